import copy
import math

import numpy
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import moepatch
from moepatch.routing import LoadMonitor, Replay, record, replay
from moepatch.routing.towers import only_tower
from tests.machine import DEVICE
from tests.models.zoo import EXPERTS, text_batch
from tests.routing.harness import (
    CHECKPOINTING,
    Stock,
    assert_identical,
    assert_same,
    build,
    gradients,
    random_ids,
    step,
    traces,
    two_layers,
)


def forced_step(model, batch, ids):
    with Stock(force=ids.flatten(0, -3)):
        return step(model, batch)


@pytest.mark.parametrize("checkpointing", CHECKPOINTING)
def test_backward_after_the_block_and_after_other_forwards(checkpointing):
    plain, batch = two_layers()
    first, second = random_ids(2, 7, 2, seed=1), random_ids(2, 7, 2, seed=2)
    parts = [forced_step(plain, batch, first), forced_step(plain, batch, second), step(plain, batch)]
    expected = {name: parts[0][name] + 2 * parts[1][name] + 3 * parts[2][name] for name in parts[0] if name != "loss"}

    model, _ = two_layers(checkpointing)
    model(**batch)
    before = traces(model)
    loss = 3 * model(**batch).loss
    with replay(model, first):
        loss = loss + model(**batch).loss
    with replay(model, second.flatten(0, 1)):
        loss = loss + 2 * model(**batch).loss
    with torch.no_grad():
        model(**text_batch(5))
    assert traces(model) == before
    loss.backward(retain_graph=True)
    model.zero_grad()
    assert traces(model) == before
    with replay(model, random_ids(2, 7, 2, seed=3)):  # nor may a replay that is on by then reach the recomputation
        model(**batch)
        assert_same(gradients(model, loss), expected)


@pytest.mark.parametrize("outer", [True, False])
@pytest.mark.parametrize("inner", ["reentrant", "non_reentrant"])
def test_a_checkpoint_around_a_checkpointed_model(outer, inner):
    model, batch = two_layers(inner)
    ids = random_ids(2, 7, 2)
    expected = forced_step(two_layers()[0], batch, ids)
    embedded = model.model.embed_tokens(batch["input_ids"])
    rest = {"attention_mask": batch["attention_mask"], "labels": batch["labels"]}
    with replay(model, ids), LoadMonitor(model) as monitor:
        loss = checkpoint(lambda x: model(inputs_embeds=x, **rest).loss, embedded, use_reentrant=outer)
    assert_same({"loss": loss.detach(), **gradients(model, loss)}, expected)
    assert monitor.read()["model"].tokens.tolist() == [12, 12]


def test_a_checkpointer_that_cannot_be_followed_is_refused():
    model, batch = two_layers("reentrant")
    for layer in model.model.layers:
        layer._gradient_checkpointing_func = torch.no_grad()(lambda function, *args: function(*args))
    with pytest.raises(moepatch.MoepatchError, match="other than torch"), replay(model, random_ids(2, 7, 2)):
        model(**batch)


def test_replay_removes_the_mismatch_between_two_copies():
    rollout, _ = two_layers()
    trainer, batch = copy.deepcopy(rollout), text_batch(200)
    with torch.no_grad():
        for parameter in trainer.parameters():
            parameter.mul_(1 + 0.004 * torch.randn_like(parameter))  # about bf16's rounding

    @torch.no_grad()
    def run(model):
        with record(model) as recording:
            log_probs = model(batch["input_ids"]).logits.log_softmax(-1)
        return recording, recording.ids.sort().values, log_probs

    recording, chosen, target = run(rollout)
    _, free, drifted = run(trainer)
    with replay(trainer, recording) as replaying:
        _, forced, replayed = run(trainer)
    flipped = (free != chosen).any(-1)
    assert flipped.any() and torch.equal(forced, chosen)
    assert (replayed - target).abs().max() < 0.2 * (drifted - target).abs().max()
    assert replaying.mismatch_by_layer[0].item() == pytest.approx(flipped[:, :, 0].float().mean().item())


def test_the_mismatch_leaves_out_padding_free_rows_and_recomputation():
    model, batch = two_layers("reentrant")
    ids = random_ids(2, 7, 2)
    ids[0, :3] = 0
    with Stock(force=ids.masked_fill(ids.sum(-1, keepdim=True) == 0, -1).flatten(0, 1)) as stock:
        expected = step(two_layers()[0], batch)
    with replay(model, ids) as replaying:
        assert_same(step(model, batch), expected)
    counted = batch["attention_mask"].flatten().bool() & (torch.arange(14, device=DEVICE) >= 3)
    pairs = zip(stock.free, stock.ids, strict=True)
    shares = [(a.sort().values != b.sort().values).any(1)[counted].float().mean().item() for a, b in pairs]
    assert replaying.mismatch_by_layer.tolist() == pytest.approx(shares)
    assert 0 < replaying.mismatch == pytest.approx(sum(shares) / 2)


def test_ids_without_any_record_do_not_pass_for_agreement():
    model, batch = two_layers()
    with replay(model, 0 * random_ids(2, 7, 2)) as replaying:
        model(**batch)
    assert math.isnan(replaying.mismatch) and replaying.mismatch_by_layer.isnan().all()


def test_a_models_own_choices_change_no_bit_in_any_order():
    model, batch = two_layers()
    model.to(torch.bfloat16)
    with record(model) as recording:
        expected = model(**batch).logits
    with replay(model, recording.ids.flip(-1)) as replaying:
        assert torch.equal(model(**batch).logits, expected)
    assert replaying.mismatch == 0


def test_every_form_of_ids():
    model, batch = build("qwen3_moe")  # its first layer is dense
    ids, real = random_ids(2, 7, 1), batch["attention_mask"].bool()
    expected = forced_step(model, batch, ids)
    array = ids.cpu().numpy().astype(numpy.uint16)
    array.flags.writeable = False
    jagged = torch.nested.as_nested_tensor(
        [row[keep] for row, keep in zip(ids, real, strict=True)], layout=torch.jagged
    )
    by_decoder_layer = torch.cat([torch.full_like(ids, 99), ids], 2)
    for form in (ids.cpu().byte(), ids.int().flatten(0, 1), ids[real], jagged, array, ids.tolist(), by_decoder_layer):
        with replay(model, form):
            assert_same(step(model, batch), expected)


def test_the_callers_ids_may_change_before_backward():
    model, batch = two_layers("non_reentrant")
    ids = random_ids(2, 7, 2).short()
    with replay(model, ids):
        expected = step(model, batch)
        loss = model(**batch).loss
    ids.zero_()
    assert_identical({"loss": loss.detach(), **gradients(model, loss)}, expected)


def test_with_one_choice_zero_is_an_expert():
    model, batch = two_layers(num_experts_per_tok=1)
    with replay(model, torch.zeros(2, 7, 2, 1, dtype=torch.int64)), LoadMonitor(model) as monitor:
        model(**batch)
    assert monitor.read()["model"].counts[:, 0].tolist() == [12, 12]


def with_lengths(*lengths):
    return torch.nested.as_nested_tensor([random_ids(length, 2) for length in lengths], layout=torch.jagged)


def with_row(*row):
    ids = random_ids(2, 7, 2)
    ids[1, 3, 1] = torch.tensor(row)
    return ids


@pytest.mark.parametrize(("row", "words"), [((1, EXPERTS), "outside"), ((3, 3), "twice")])
def test_a_wrong_row_routes_freely_until_its_verdict_is_enforced(row, words):
    (model, batch), verdicts = two_layers(), []
    with Replay(only_tower(model, "replay"), with_row(*row), verdicts), record(model) as ran:
        model(**batch)
    with replay(model, with_row(-1, -1)), record(model) as expected:
        model(**batch)
    assert torch.equal(ran.ids, expected.ids)
    with pytest.raises(moepatch.OptionError, match=words):
        verdicts[0].enforce()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: with_row(1, EXPERTS), r"at \[1, 3\], layer 1, name an expert outside 0 to 5: \[1, 6\]"),
        (lambda: with_row(1, 2**16 + 2), "outside"),
        (lambda: with_row(-1, 2), "outside"),
        (lambda: with_row(3, 3), "an expert twice"),
        (lambda: random_ids(2, 7, 3), r"with 2 layers and k = 2, not \[2, 7, 3, 2\]"),
        (lambda: random_ids(2, 7, 2)[..., :1], "k = 2"),
        (lambda: random_ids(2), r"\[batch, seq, layers, k\]"),
        (lambda: random_ids(2, 7, 2).float(), "integers"),
        (lambda: None, "not NoneType"),
        (lambda: random_ids(7, 2, 2), r"\[7, 2\], but the input's is \[2, 7\]"),
        (lambda: with_lengths(5, 7), r"lengths \[5, 7\], but the input's are \[7, 5\]"),
        (lambda: with_lengths(6, 8), r"lengths \[6, 8\], but the input's are \[7, 7\]"),
        (lambda: random_ids(13, 2), r"13 tokens, but the forward has 14 \(12 without padding\)"),
    ],
)
def test_bad_ids_are_refused_and_leave_nothing_behind(make, words):
    model, batch = two_layers()
    model(**batch)
    before = traces(model)
    with pytest.raises(moepatch.OptionError, match=words), replay(model, make()):
        model(**batch)
    assert traces(model) == before


def test_misuse_is_named():
    model, batch = two_layers()
    unused = pytest.warns(moepatch.MoepatchWarning, match="nothing was replayed")
    with unused, replay(model, random_ids(14, 2)), pytest.raises(moepatch.OptionError, match="already replaying"):
        replay(model, random_ids(14, 2))
    with record(model) as recording:
        with pytest.raises(moepatch.MoepatchError, match="no whole forward"):
            replay(model, recording)
        model(**batch)
        with pytest.raises(moepatch.OptionError, match="one batch"):
            model(**batch)
    with pytest.raises(moepatch.OptionError, match="outside 0 to 2"):
        replay(two_layers(num_experts=3)[0], recording)
    with pytest.raises(moepatch.OptionError, match="no MoE layers"):
        record(build("qwen3")[0])


def test_recording_a_generation():
    model, _ = two_layers()
    prompts = {key: value.flip(1) for key, value in text_batch().items() if key != "labels"}  # padded on the left
    with record(model.eval()) as recording, LoadMonitor(model) as monitor:
        tokens = model.generate(**prompts, max_new_tokens=4, min_new_tokens=4, do_sample=False, use_cache=True)
    assert recording.ids.shape == (2, 10, 2, 2)
    assert monitor.read(evaluation=True)["model"].tokens.tolist() == [18, 18]
    mask = torch.nn.functional.pad(prompts["attention_mask"], (0, 4), value=1)
    ids = torch.nn.functional.pad(recording.ids, (0, 0, 0, 0, 0, 1), value=-1)  # the last token was never fed back
    with replay(model, ids) as replaying:
        model(tokens, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0))
    assert replaying.mismatch == 0
