"""The fused head and loss against a Linear followed by `F.cross_entropy`."""

import pytest
import torch
import torch.nn.functional as F

import moepatch
from moepatch import ops
from tests.kernels.harness import assert_matches, differentiate, new_site, randn, relative_error
from tests.machine import DEVICE, DTYPES, GPU, HALF
from tests.ops.shapes import Shapes

BACKENDS = ["triton", "reference"]
REAL = (2500, 2048, 151936) if GPU else (200, 32, 1003)


def inputs(tokens, hidden, vocabulary, dtype=torch.float32):
    """Every fifth label is ignored."""
    labels = torch.randint(vocabulary, (tokens,), device=DEVICE)
    labels[1:2], labels[2:3], labels[::5] = 0, vocabulary - 1, -100
    return randn(tokens, hidden, dtype=dtype), randn(vocabulary, hidden, dtype=dtype, scale=2 * hidden**-0.5), labels


def plain(labels, temperature=1.0, cap=None):
    def run(hidden, weight):
        logits = F.linear(hidden, weight)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        logits = logits if cap is None else torch.tanh(logits / cap) * cap
        return F.cross_entropy(logits / temperature, labels, reduction="sum")

    return run


def fused(labels, temperature=1.0, cap=None):
    return lambda site, *tensors: ops.cross_entropy(site, *tensors, labels, temperature, -100, cap)


def on(backend, labels, temperature=1.0):
    site = new_site(backend)
    return lambda *tensors: fused(labels, temperature)(site, *tensors)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [pytest.param(REAL, marks=[pytest.mark.large] * GPU), (37, 40, 1003)], ids=str)
def test_loss_and_gradients(shape, dtype):
    *tensors, labels = inputs(*shape, dtype)
    assert_matches(fused(labels, 0.7), plain(labels, 0.7), tensors)


def test_fp32_weights_under_autocast():
    *tensors, labels = inputs(37, 32, 1003)
    assert_matches(fused(labels), plain(labels), tensors, autocast=HALF)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("cap", [1.5, 30.0, 1e5])
def test_a_soft_cap(cap, dtype):
    *tensors, labels = inputs(11, 40, 20003 if GPU else 1003, dtype)
    assert_matches(fused(labels, 0.7, cap), plain(labels, 0.7, cap), tensors)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.filterwarnings("ignore:.*in a backward pass:moepatch.MoepatchWarning")
def test_a_soft_cap_with_entropy(backend, create_graph):
    *tensors, labels = inputs(7, 32, 5000)
    hidden, weight = (tensor.requires_grad_() for tensor in tensors)
    site, kept = new_site(backend), labels != -100
    site.strict = not create_graph
    every = (torch.tanh(F.linear(hidden, weight).double() / 1.5) * 1.5 / 0.7).log_softmax(1)
    truth = every.gather(1, labels.clamp(min=0)[:, None])[:, 0] * kept, -(every.exp() * every).sum(1) * kept
    ours = ops.token_log_probs(site, hidden, weight, labels, 0.7, -100, True, 1.5)
    results = [
        (*pair, *torch.autograd.grad((pair[0] + 3 * pair[1]).sum(), tensors, create_graph=create_graph))
        for pair in (ours, truth)
    ]
    assert site.calls == {backend: 1}
    assert max(map(relative_error, *results)) < 1e-4


def test_the_definition():
    *tensors, labels = inputs(37, 32, 5000)
    truth, upstream = differentiate(plain(labels, 0.7), [tensor.double() for tensor in tensors])
    results, _ = differentiate(on("reference", labels, 0.7), tensors, upstream)
    assert max(map(relative_error, results, truth)) < 1e-4


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("tokens", [0, 5])
def test_no_label_at_all(backend, tokens):
    hidden, weight, labels = inputs(tokens, 32, 1003)
    results, _ = differentiate(on(backend, labels.fill_(-100)), [hidden.fill_(float("nan")), weight])
    assert not any(result.any() for result in results)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_loss_scale_keeps_fp16_gradients_of_a_large_vocabulary(backend):
    """A probability of 1/V is subnormal in fp16 until it is scaled."""
    *tensors, labels = inputs(4, 16, 151936, torch.float16)
    scale = [torch.tensor(1024.0, device=DEVICE)]
    truth, _ = differentiate(plain(labels), [tensor.double() for tensor in tensors], scale)
    unseen = torch.ones(151936, dtype=torch.bool, device=DEVICE).index_fill(0, labels.clamp(min=0), False)
    ours, stock = (differentiate(run, tensors, scale)[0][2][unseen] for run in (on(backend, labels), plain(labels)))
    assert relative_error(ours, truth[2][unseen]) <= 1.5 * relative_error(stock, truth[2][unseen])


@pytest.mark.parametrize("backend", BACKENDS)
def test_ignored_tokens_and_a_frozen_head_cost_nothing_and_all_logits_are_never_held(backend):
    hidden, weight, labels = inputs(600, 24, 4500)
    labels[170:] = -100
    with Shapes() as shapes:
        on(backend, labels)(hidden.requires_grad_(), weight).backward()
    assert max(shape.numel() for shape in shapes.made) < int((labels != -100).sum()) * 4500
    assert weight.shape not in shapes.made
    assert hidden.grad[1].any() and not hidden.grad[170:].any()


def test_a_retained_graph_and_a_trained_head_on_frozen_states():
    hidden, weight, labels = inputs(9, 32, 1003)
    loss = on("triton", labels)(hidden, weight.requires_grad_())
    (truth,) = torch.autograd.grad(plain(labels)(hidden, weight), weight)
    for factor in (3, -0.5):
        assert relative_error(torch.autograd.grad(loss * factor, weight, retain_graph=True)[0], truth * factor) < 1e-4


@pytest.mark.parametrize("backend", BACKENDS)
def test_it_compiles_in_one_graph(backend):
    hidden, weight, labels = inputs(9, 32, 1003)
    truth, upstream = differentiate(plain(labels), [hidden.double(), weight.double()])
    hidden[0] = float("nan")
    compiled = torch.compile(on(backend, labels), fullgraph=True, backend="aot_eager")
    assert max(map(relative_error, differentiate(compiled, [hidden, weight], upstream)[0], truth)) < 1e-4


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_label_outside_the_vocabulary(backend):
    hidden, weight, labels = inputs(9, 32, 1003)
    labels[7] = 1003
    with pytest.raises(moepatch.OptionError, match="label 1003 "):
        on(backend, labels)(hidden, weight)


@pytest.mark.gpu
def test_one_wait_for_the_device_and_the_same_bits():
    *tensors, labels = inputs(700, 256, 49155, torch.bfloat16)
    first, upstream = differentiate(on("triton", labels), tensors)
    leaves = [tensor.requires_grad_() for tensor in tensors]
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning) as caught:
            loss = on("triton", labels)(*leaves)
            again = [loss, *torch.autograd.grad(loss, leaves, upstream)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1
    assert all(map(torch.equal, first, again))
