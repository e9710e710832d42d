"""`linear_log_probs` against a head that holds all its logits."""

import pytest
import torch
import torch.nn.functional as F

import moepatch
from moepatch.ops.log_probs import SLICE
from moepatch.patching.site import site_of
from tests.kernels.harness import differentiate, randn, relative_error
from tests.machine import DEVICE, GPU
from tests.ops.shapes import Shapes

VOCABULARY = 2 * SLICE + 1003
KERNELS = site_of("moepatch.linear_log_probs")


@pytest.fixture(params=["reference", "triton"])
def backend(request):
    """Proves that the kernels ran, or that they did not."""
    moepatch.apply(backend=request.param, disable="all")
    KERNELS.forget()
    yield request.param
    assert (bool(KERNELS.calls), KERNELS.fallbacks) == (request.param == "triton", {})


def inputs(shape=(37,), vocabulary=VOCABULARY, dtype=torch.float32):
    """The first label is ignored, and the next ones lie at the edges of the slices."""
    labels = torch.randint(vocabulary, shape, device=DEVICE)
    edges = torch.tensor([-100, 0, vocabulary - 1, (SLICE - 1) % vocabulary, SLICE % vocabulary])
    labels.view(-1)[:5] = edges[: labels.numel()]
    return randn(*shape, 32, dtype=dtype), randn(vocabulary, 32, dtype=dtype, scale=0.4), labels


def plain(labels, temperature=0.7, entropy=True):
    def run(hidden, weight):
        logits = F.linear(hidden, weight)
        every = (logits.to(torch.promote_types(logits.dtype, torch.float32)) / temperature).log_softmax(-1)
        kept = labels != -100
        picked = every.gather(-1, labels.clamp(min=0)[..., None])[..., 0] * kept
        return picked, -(every.exp() * every).sum(-1) * kept if entropy else None

    return run


def ours(labels, temperature=0.7, entropy=True):
    return lambda *tensors: moepatch.linear_log_probs(*tensors, labels, temperature=temperature, entropy=entropy)


def errors(function, hidden, weight, labels, **options):
    """Of both results and both gradients, under random signed weights for each token."""
    torch.manual_seed(1)
    truth, upstream = differentiate(plain(labels, **options), [hidden.double(), weight.double()])
    results, _ = differentiate(function(labels, **options), [hidden, weight], upstream)
    assert [result.shape for result in results] == [exact.shape for exact in truth]
    assert [result.dtype for result in (results[0], *results[-2:])] == [torch.float32, hidden.dtype, weight.dtype]
    return torch.stack([relative_error(got, exact) for got, exact in zip(results, truth, strict=True)])


@pytest.mark.parametrize("entropy", [False, True])
@pytest.mark.parametrize("vocabulary", [1003, SLICE, VOCABULARY])
@pytest.mark.parametrize("shape", [(37,), (3, 5), (1,), (0,)], ids=str)
def test_results_and_gradients(backend, shape, vocabulary, entropy):
    assert errors(ours, *inputs(shape, vocabulary), entropy=entropy).max() < 1e-4


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("reference", torch.bfloat16), *[(backend, torch.float16) for backend in ("reference", "triton")]]
    + [("triton", torch.bfloat16)] * GPU,
    indirect=["backend"],
    ids=str,
)
def test_16_bits_are_as_good_as_stock(backend, dtype, autocast):
    tensors = inputs((100,), dtype=torch.float32 if autocast else dtype)
    with torch.autocast(DEVICE.type, dtype, enabled=autocast):
        assert (errors(ours, *tensors) <= 1.5 * errors(plain, *tensors)).all()


@pytest.mark.parametrize("shift", [-150, 0, 150])
def test_a_shift_of_all_logits_changes_nothing(backend, shift):
    hidden, weight, labels = inputs((16,), 151936)
    hidden[:, 0], weight[:, 0] = 0, 1
    truth = plain(labels)(hidden.double(), weight.double())
    hidden[:, 0] = shift
    result = ours(labels)(hidden, weight)
    assert (result.log_probs <= 0).all()
    assert relative_error(result.log_probs, truth[0]) < 1e-4 and relative_error(result.entropy, truth[1]) < 1e-4


@pytest.mark.parametrize(
    ("backend_name", "disable", "fused"), [("", "", GPU), ("triton", "", True), ("triton", "all", False)]
)
def test_without_apply_the_device_and_the_variables_decide(backend_name, disable, fused, monkeypatch):
    monkeypatch.setenv("MOEPATCH_BACKEND", backend_name)
    monkeypatch.setenv("MOEPATCH_DISABLE", disable)
    KERNELS.forget()
    assert errors(ours, *inputs((5,), 1003)).max() < 1e-4
    assert KERNELS.calls == ({"triton": 1} if fused else {})


def test_it_compiles_without_apply():
    def compiled(labels):
        return torch.compile(ours(labels), fullgraph=True, backend="aot_eager")

    assert errors(compiled, *inputs((5,), 1003)).max() < 1e-4


def test_an_ignored_token_may_hold_anything(backend):
    hidden, weight, labels = inputs()
    clean, upstream = differentiate(ours(labels), [hidden, weight])
    hidden[0] = float("nan")
    results, _ = differentiate(ours(labels), [hidden, weight], upstream)
    assert all(map(torch.equal, results, clean))
    assert not any(result[0].any() for result in results[:3])


def test_an_ignore_index_inside_the_vocabulary(backend):
    hidden, weight, labels = inputs()
    result = moepatch.linear_log_probs(hidden, weight, labels.clamp(min=0).short(), ignore_index=0)
    assert result.entropy is None
    assert torch.equal(result.log_probs, ours(labels.masked_fill(labels == 0, -100), 1.0)(hidden, weight).log_probs)


def test_all_logits_are_never_held_and_a_frozen_head_gets_no_buffer(backend):
    """These tokens make two of the kernels' chunks, and each must meet its own upstream gradient in either."""
    hidden, weight, labels = inputs((140,), SLICE + 1003)
    truth, upstream = differentiate(lambda x: plain(labels)(x, weight.double()), [hidden.double()])
    with Shapes() as shapes:
        results, _ = differentiate(lambda x: ours(labels)(x, weight), [hidden], upstream)
    assert 140 * 32 < max(shape.numel() for shape in shapes.made) < 140 * len(weight)
    assert weight.shape not in shapes.made
    assert len(results) == 3 and max(map(relative_error, results, truth)) < 1e-4


def test_the_same_bits_with_and_without_gradients_and_entropy(backend):
    hidden, weight, labels = inputs()
    trained = ours(labels)(hidden, weight.requires_grad_())
    with torch.no_grad():
        assert torch.equal(ours(labels, entropy=False)(hidden, weight).log_probs, trained.log_probs)


def test_it_compiles_in_one_graph(backend):
    def compiled(labels):
        return torch.compile(ours(labels), fullgraph=True, backend="aot_eager")

    assert errors(compiled, *inputs()).max() < 1e-4


@pytest.mark.parametrize("label", [-1, VOCABULARY])
def test_a_label_outside_the_vocabulary(label):
    hidden, weight, labels = inputs()
    labels[7] = label
    if GPU:
        assert ours(labels)(hidden, weight).log_probs.isnan().nonzero().tolist() == [[7]]
    else:
        with pytest.raises(moepatch.OptionError, match=f"label {label} "):
            ours(labels)(hidden, weight)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("weight", lambda weight: torch.nn.Linear(32, 9), "weight is a Linear.*lm_head.weight"),
        ("weight", lambda weight: weight.T, r"\[V, H\].*\[32, 9195\]"),
        ("weight", lambda weight: weight.half(), "float32 and torch.float16"),
        ("weight", lambda weight: weight.to("meta"), "weight is on meta"),
        ("labels", lambda labels: labels[1:], r"\[36\]"),
        ("labels", lambda labels: labels.float(), "must be integers"),
        ("temperature", lambda _: 0, "above 0"),
        ("temperature", lambda _: float("nan"), "above 0"),
        ("ignore_index", lambda _: None, "must be an integer"),
    ],
)
def test_bad_arguments_name_their_cause(name, change, message):
    arguments = dict(zip(("hidden", "weight", "labels"), inputs(), strict=True))
    with pytest.raises(moepatch.OptionError, match=message):
        moepatch.linear_log_probs(**{**arguments, name: change(arguments.get(name))})
