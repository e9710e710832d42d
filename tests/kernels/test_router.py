import pytest
import torch

from moepatch import ops
from moepatch.ops.router import reference
from tests.kernels.harness import assert_matches, new_site, randn
from tests.machine import DEVICE, DTYPES, GPU, HALF


def check(logits, k, renormalize, dtype):
    ids = reference(logits, k, renormalize, dtype)[1]
    assert torch.equal(ops.route(new_site(), logits, k, renormalize, dtype)[1], ids)
    assert_matches(
        lambda site, x: ops.route(site, x, k, renormalize, dtype)[0],
        lambda x: reference(x, k, renormalize, x.dtype if x.dtype == torch.float64 else dtype)[0],
        [logits],
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("renormalize", [False, True])
def test_real_shape(dtype, renormalize):
    check(randn(16384 if GPU else 50, 128, dtype=dtype), 8, renormalize, dtype)


@pytest.mark.parametrize(
    ("tokens", "experts", "k"), [(0, 8, 2), (1, 8, 2), (37, 8, 8), (37, 60, 1), (9, 512, 10), (3, 1, 1)]
)
def test_other_shapes(tokens, experts, k):
    check(randn(tokens, experts), k, False, torch.float32)


def test_fp32_scores_from_16_bit_logits():
    check(randn(200, 8, dtype=HALF), 2, True, torch.float32)


@pytest.mark.parametrize("shift", [-150.0, 150.0])
def test_large_logits(shift):
    check(randn(37, 8) + shift, 2, False, torch.float32)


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
    scores, ids = ops.route(new_site(backend), torch.tensor(list(rows), device=DEVICE), 3, True, torch.float32)
    assert ids.dtype == torch.int64
    assert ids.tolist() == list(rows.values())
    assert scores[:3].isfinite().all()
    assert scores[3:].isnan().all()
