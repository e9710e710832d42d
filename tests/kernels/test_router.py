import pytest
import torch

from moepatch import ops
from moepatch.errors import FallbackError
from moepatch.ops import Groups, RouterSpec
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
