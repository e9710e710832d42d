import pytest
import torch

from moepatch import ops
from moepatch.cuda.router_capacity import overflow
from moepatch.errors import FallbackError
from moepatch.ops import Groups, RouterSpec
from moepatch.ops import router_controls as controls
from moepatch.ops.router import reference, weights_of
from tests.kernels.harness import assert_matches, new_site, randn
from tests.machine import DEVICE, DTYPES, GPU, HALF


def check(logits, spec, dtype, bias=None, keys=None):
    ids = reference(logits, spec, dtype, bias, keys)[1]
    assert torch.equal(ops.route(new_site(), logits, spec, dtype, bias, keys)[1], ids)
    assert_matches(
        lambda site, x: ops.route(site, x, spec, dtype, bias, keys)[0],
        lambda x: weights_of(x, ids, spec, x.dtype if x.dtype == torch.float64 else dtype),
        [logits],
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("renormalize", [False, True])
def test_real_shape(dtype, renormalize):
    check(randn(16384 if GPU else 50, 128, dtype=dtype), RouterSpec(8, renormalize=renormalize), dtype)


@pytest.mark.parametrize(
    ("tokens", "experts", "k"), [(0, 8, 2), (1, 8, 2), (37, 8, 8), (37, 60, 1), (9, 512, 10), (3, 1, 1)]
)
def test_other_shapes(tokens, experts, k):
    check(randn(tokens, experts), RouterSpec(k), torch.float32)


def test_fp32_scores_from_16_bit_logits():
    check(randn(200, 8, dtype=HALF), RouterSpec(2, renormalize=True), torch.float32)


@pytest.mark.parametrize("shift", [-150.0, 150.0])
def test_large_logits(shift):
    check(randn(37, 8) + shift, RouterSpec(2), torch.float32)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("backend", ["triton", "reference"])
def test_ties_go_to_the_lowest_id_and_ids_stay_valid(backend):
    inf, nan = float("inf"), float("nan")
    rows = {
        (1.0, 2.0, 2.0, 2.0, 2.0): [1, 2, 3],
        (-0.0, 0.0, -0.0, 0.0, -1.0): [0, 1, 2],
        (-inf, -inf, -inf, 5.0, -inf): [3, 0, 1],
        (0.0, nan, inf, 1.0, nan): [1, 4, 2],
        (nan, nan, nan, nan, nan): [0, 1, 2],
    }
    spec = RouterSpec(3, renormalize=True)
    scores, ids = ops.route(new_site(backend), torch.tensor(list(rows), device=DEVICE), spec, torch.float32)
    assert ids.dtype == torch.int64
    assert ids.tolist() == list(rows.values())
    assert scores[:3].isfinite().all()
    assert scores[3:].isnan().all()


SCORED = {
    "deepseek_v3": (256, RouterSpec(8, "given", True, eps=1e-20, scale=2.5, groups=Groups(8, 4))),
    "kimi": (384, RouterSpec(8, "given", True, eps=1e-20, scale=2.8, groups=Groups(1, 1))),
    "deepseek_v2": (160, RouterSpec(6, "given", scale=16.0, groups=Groups(8, 3, best=1))),
    "odd groups": (72, RouterSpec(5, "given", True, eps=0.5, groups=Groups(6, 2, zeroed=True))),
    "more choices than the groups hold": (15, RouterSpec(7, "given", True, groups=Groups(3, 1))),
    "some sums under the minimum": (12, RouterSpec(3, "given", True, min_sum=1.8)),
    "sigmoid": (72, RouterSpec(6, "sigmoid")),
    "renormalized sigmoid": (72, RouterSpec(6, "sigmoid", True)),
    "scaled softmax": (12, RouterSpec(4, "softmax", True, scale=0.25)),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", SCORED)
def test_biases_groups_and_scales(case, dtype):
    experts, spec = SCORED[case]
    logits = randn(4099 if GPU else 9, experts, dtype=dtype)
    # Mostly negative keys, which lose to the masked experts where those count as 0.
    bias = randn(experts, dtype=dtype, scale=0.2) - 0.9
    check(logits.sigmoid() if spec.score == "given" else logits, spec, dtype, bias)


def test_keys_decide_in_place_of_the_scores():
    check(randn(9, 12).softmax(1), RouterSpec(3, "given", True), torch.float32, keys=randn(12, 9).T)


@pytest.mark.parametrize(("bias_dtype", "best"), [(HALF, 0), (torch.float32, 1)], ids=str)
def test_the_bias_is_added_in_the_dtype_that_pytorch_adds_in(bias_dtype, best):
    scores = torch.tensor([[0.5, 0.5 + 2**-7]], device=DEVICE, dtype=HALF)
    bias = torch.full((2,), 64.0, device=DEVICE, dtype=bias_dtype)
    assert ops.route(new_site(), scores, RouterSpec(1, "given"), HALF, bias)[1].item() == best


def test_the_bias_gets_no_gradient_and_may_change_before_the_backward():
    scores, bias = randn(9, 12).sigmoid().requires_grad_(), torch.nn.Parameter(randn(12))
    spec = RouterSpec(3, "given", True, groups=Groups(3, 2))
    weights, ids = ops.route(new_site(), scores, spec, torch.float32, bias)
    with torch.no_grad():
        bias.neg_()
    weights.square().sum().backward()
    expected = torch.autograd.grad(weights_of(scores, ids, spec, torch.float32).square().sum(), scores)[0]
    torch.testing.assert_close(scores.grad, expected)
    assert bias.grad is None
    assert not ops.route(new_site(), scores.detach(), spec, torch.float32, bias)[0].requires_grad


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("groups", [Groups(3, 2), Groups(3, 1, best=1), Groups(5, 2, zeroed=True)], ids=str)
def test_groups_break_ties_and_rank_nan_as_the_definition_does(groups):
    values = torch.tensor([-torch.inf, -torch.inf, -1.0, -0.0, 0.0, 1.0, 1.0, torch.inf, torch.nan], device=DEVICE)
    scores = values[torch.randint(9, (64, 15), device=DEVICE)]
    scores[:9] = values[:, None]
    spec = RouterSpec(6, "given", groups=groups)
    ids = ops.route(new_site(), scores, spec, torch.float32)[1]
    assert torch.equal(ids.cpu(), reference(scores.cpu(), spec, torch.float32)[1])


@pytest.mark.parametrize(
    ("spec", "bias", "words"),
    [
        (RouterSpec(2, groups=Groups(5, 1)), 12, "do not form the groups"),
        (RouterSpec(2, groups=Groups(12, 3)), 12, "do not form the groups"),
        (RouterSpec(2, groups=Groups(3, 4)), 12, "do not form the groups"),
        (RouterSpec(2), 1, "one value for each expert"),
        (RouterSpec(2, scale=torch.ones((), requires_grad=True)), 12, "not a constant number"),
    ],
)
def test_calls_outside_the_contract_are_declined(spec, bias, words):
    with pytest.raises(FallbackError, match=words):
        ops.route(new_site(), randn(3, 12), spec, torch.float32, randn(bias))


def _chosen(tokens, experts, spec, dtype=torch.float32):
    logits = randn(tokens, experts, dtype=dtype)
    logits = logits.sigmoid() if spec.score == "given" else logits
    return logits, *reference(logits, spec, dtype), torch.rand(tokens, device=DEVICE) < 0.8


def _assert_like_definition(op, definition, inputs):
    """The tools' ops count no call of their own."""

    def counted(site, *tensors):
        site.count_call("triton")
        results = op(site, *tensors)
        assert not site.fallbacks
        return results

    assert_matches(counted, definition, inputs)


@pytest.mark.parametrize(
    ("experts", "spec", "dtype"),
    [
        (128, RouterSpec(8, renormalize=True), HALF),
        (60, RouterSpec(1), torch.float32),
        (72, RouterSpec(6, "sigmoid", True), torch.float32),
        (12, RouterSpec(3, "given", True, eps=1e-20, scale=2.5), torch.float32),
    ],
)
def test_given_ids_replace_another_set_of_experts(experts, spec, dtype):
    logits, weights, ids, _ = _chosen(4099 if GPU else 19, experts, spec, dtype)
    given = ids.roll(1, 0).short()
    given[::3], given[1] = ids[::3].flip(1), -1
    ours = controls.force(new_site(), logits, spec, weights, ids, given)
    theirs = controls.force(new_site("reference"), logits, spec, weights, ids, given)
    assert torch.equal(ours[1], theirs[1]) and torch.equal(ours[2], theirs[2]) and 0 < ours[2].sum() < len(ids)
    assert torch.equal(ours[0][~ours[2]], weights[~ours[2]])
    _assert_like_definition(
        lambda site, x, w: controls.force(site, x, spec, w, ids, given)[0],
        lambda x, w: controls.forced(lambda ids: weights_of(x, ids, spec, w.dtype), w, ids, given)[0],
        [logits, weights],
    )


@pytest.mark.parametrize(
    ("tokens", "experts", "k", "factor", "padded"),
    [
        (0, 3, 2, 1.0, False),
        (1, 3, 3, 1e-9, False),
        (40, 3, 1, 1e30, True),
        (30, 3, 2, 1.1, False),
        (16385, 128, 8, 1.0, True) if GPU else (1100, 5, 3, 0.7, True),
    ],
)
def test_the_slots_over_capacity(tokens, experts, k, factor, padded, monkeypatch):
    if not GPU:  # so that a program takes several tiles
        monkeypatch.setattr("moepatch.cuda.router_capacity._TOKENS", 1024)
        monkeypatch.setattr("moepatch.cuda.router_capacity._IDS", 2048)
    _, weights, ids, real = _chosen(tokens, experts, RouterSpec(k))
    odd = torch.tensor([0.0, -0.0, -1.0, 0.25, 0.25, 0.25, float("inf"), -float("inf"), float("nan")], device=DEVICE)
    odd, upstream = odd[torch.randint(len(odd), ids.shape, device=DEVICE)], randn(tokens, k)
    for values in (weights, weights.bfloat16(), odd.half(), odd.bfloat16()):
        arguments = ids, values.requires_grad_(), real if padded else None, experts, factor
        # The op declines bf16 in the interpreter, which adds it wrongly. This kernel only widens it.
        found = controls.overflow(new_site(), *arguments) if values is weights else overflow("test", *arguments)
        ours, theirs = (
            (kept, dropped, *torch.autograd.grad(kept, values, upstream.to(values.dtype)))
            for kept, dropped in (found, controls.capped(*arguments))
        )
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


def test_capacity_keeps_the_slots_that_name_no_expert_or_repeat_one():
    ids, weights = torch.tensor([[0, -1, 0], [3, 1, -1]] * 200, device=DEVICE), randn(400, 3)
    kept, dropped = controls.overflow(new_site(), ids, weights, None, 3, 0.25)
    assert dropped.sum(0).tolist() == [0, 100, 100]
    assert torch.equal(kept, weights.masked_fill(dropped, 0))


@pytest.mark.parametrize(
    ("tokens", "experts", "dtype", "scored", "coefficients"),
    [
        (16385 if GPU else 70, 128, HALF, False, (0.3, 0.05)),
        (45, 60, torch.float32, True, (0.3, 0.05)),
        (9, 6, torch.float32, False, (0.0, 0.05)),
        (1, 6, torch.float32, False, (0.3, 0.0)),
    ],
)
def test_the_routers_losses(tokens, experts, dtype, scored, coefficients, monkeypatch):
    if not GPU:  # so that a program takes several tiles
        monkeypatch.setattr("moepatch.cuda.router_losses._MOST_PROGRAMS", 2)
    logits, _, ids, real = _chosen(tokens, experts, RouterSpec(4), dtype)
    rest = ids, real if tokens > 9 else None, *coefficients
    inputs = [logits, randn(tokens, experts).softmax(1)] if scored else [logits]
    ours, theirs = (
        controls.router_losses(site, *(*inputs, None)[:2], *rest) for site in (new_site(), new_site("reference"))
    )
    torch.testing.assert_close(ours, theirs)
    _assert_like_definition(
        lambda site, x, p=None: controls.router_losses(site, x, p, *rest)[0],
        lambda x, p=None: controls.losses_of(x, p, *rest)[0],
        inputs,
    )


@pytest.mark.parametrize("tokens", [0, 3])
def test_the_losses_of_no_real_token_are_zero(tokens):
    logits, _, ids, real = _chosen(tokens, 6, RouterSpec(2))
    loss, terms = controls.router_losses(new_site(), logits.requires_grad_(), None, ids, real & False, 1.0, 1.0)
    assert not loss and not terms.any() and not torch.autograd.grad(loss, logits)[0].any()
