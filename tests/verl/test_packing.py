"""The bounds that the hook hands to transformers' flash attention, and its copies. None of this needs verl."""

import pytest
import torch
from transformers import masking_utils

from moepatch.integrations.verl import masks, packing, transfers
from tests.machine import DEVICE
from tests.models.zoo import SPECIMENS, cases, only
from tests.routing.test_on_gpu import no_sync
from tests.verl.flash import flash_attention

pytestmark = only(">=5.9", "verl pins 5.9")
OFFSETS, POSITIONS = torch.tensor([0, 3, 4, 9]), torch.tensor([[0, 1, 2, 0, 0, 1, 2, 3, 4]])


@pytest.mark.parametrize("name", cases(sorted(packing.MODEL_TYPES)))
def test_the_bounds_change_nothing(name):
    model, ids = SPECIMENS[name].build().cpu(), torch.arange(3, 12)[None]

    def run(**bounds):
        with flash_attention(model) as calls:
            logits = model(input_ids=ids, position_ids=POSITIONS, use_cache=False, **bounds).logits
        return calls, [logits, *torch.autograd.grad(logits.square().sum(), model.parameters(), materialize_grads=True)]

    assert not packing.takes_bounds(model)
    (found, expected), (told, results) = run(), run(**packing.bounds(OFFSETS, POSITIONS))
    assert packing.takes_bounds(model)
    assert found == [([0, 3, 4, 9], 5, False)] * 2 and told == [([0, 3, 4, 9], 5, True)] * 2
    assert all(map(torch.equal, results, expected))


@pytest.mark.parametrize("name", cases(["qwen3_next", "qwen3_vl_moe"]))
def test_hybrids_and_vision_models_get_no_bounds(name):
    model = SPECIMENS[name].build()
    with flash_attention(model):
        assert not packing.takes_bounds(model)


def test_a_class_from_elsewhere_gets_no_bounds():
    model = SPECIMENS["qwen3_moe"].build()
    model.__class__ = type("Remote", (type(model),), {"__module__": __name__})
    with flash_attention(model):
        assert not packing.takes_bounds(model)


@pytest.mark.parametrize(
    ("offsets", "positions"),
    [
        ([0, 3], [[0, 1, 2]]),
        ([0, 2, 4], [[0, 1, 2, 3]]),
        ([0, 2, 4], [[0, 1, 1, 2]]),
        ([0, 3, 4], [[0, 1, 0, 0]]),
        ([0, 2, 2, 4], [[0, 1, 0, 1]]),
        ([0, 2, 4], [[0, 1, 0, 1, 0]]),
        ([0, 2, 4], [[[0, 1, 0, 1]]]),
    ],
    ids=["one_sequence", "no_restart", "late_start", "restart_inside", "empty_sequence", "padded", "mrope"],
)
def test_other_rows_get_no_bounds(offsets, positions):
    assert not packing.bounds(torch.tensor(offsets), torch.tensor(positions))


def test_marked_positions_give_the_mask_the_same_sequences():
    stock, marked = masking_utils.find_packed_sequence_indices, POSITIONS.clone()
    setattr(marked, masks.COUNTS_FROM_ZERO, True)
    assert torch.equal(masks._wrap(None)(marked), stock(POSITIONS))
    assert masks._wrap(stock)(torch.arange(4)[None]) is None


@pytest.mark.gpu
def test_the_copies_do_not_wait():
    ids = torch.arange(2**20).view(-1, 8).short()
    with no_sync():
        download = transfers.Download(transfers.upload(ids[:, :4], torch.device(DEVICE)) + 1)
    back = download.wait()
    assert torch.equal(back, ids[:, :4] + 1) and not back.is_pinned()
