import pytest
import torch

from moepatch import ops
from tests.kernels.harness import randn
from tests.npu.harness import DTYPES, assert_matches, new_site


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("tokens", [0, 137])
def test_scores_are_those_of_the_stock_routers(tokens, dtype, renormalize):
    def stock(logits):
        scores = logits.softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32)).topk(4).values
        return (scores / scores.sum(1, keepdim=True) if renormalize else scores).to(logits.dtype)

    spec = ops.RouterSpec(4, renormalize=renormalize)
    logits = (torch.rand(tokens, 32).argsort(1) / 8).to(dtype)  # no ties
    assert_matches(lambda site, logits: ops.route(site, logits, spec, dtype)[0], stock, [logits])


def test_ties_go_to_the_lowest_id():
    logits = randn(50, 128).round().bfloat16()
    _, ids = ops.route(new_site(), logits, ops.RouterSpec(8), torch.float32)
    assert ids.dtype == torch.int64
    assert ids.tolist() == [sorted(range(128), key=lambda e, row=row: (-row[e], e))[:8] for row in logits.tolist()]


def test_a_bias_and_groups_decide_the_choice_and_not_the_weights():
    scores, bias = torch.tensor([[0.9, 0.1, 0.5, 0.3, 0.2, 0.2]]), torch.tensor([0.0, 0.0, 0.0, 0.4, 0.0, 0.0])
    spec = ops.RouterSpec(2, "given", True, scale=2.0, groups=ops.Groups(3, 1))
    weights, ids = ops.route(new_site(), scores, spec, torch.float32, bias)
    assert ids.tolist() == [[3, 2]]
    torch.testing.assert_close(weights, torch.tensor([[0.75, 1.25]]))
