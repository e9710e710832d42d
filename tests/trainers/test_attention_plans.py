"""An attention on zeros runs on autograd's thread when the length changes, and changes nothing."""

import threading
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.integrations import sdpa_attention

import moepatch
from moepatch.hf.layer import attention_plans
from moepatch.ops.dispatch import product_dtype
from tests.machine import DEVICE, GPU, HALF
from tests.trainers.harness import STACKED, gradients
from tests.trainers.test_replay import assert_same_bits, model_of, one_by_one

pytestmark = pytest.mark.elsewhere(not STACKED, reason="transformers 4 is not replayed")
LENGTHS = (64, 64, 72, 80, 72)


@pytest.fixture
def attentions(monkeypatch):
    """For each that transformers runs: its thread, the layouts of k and v, and whether they are zeros."""
    calls, use_gqa = [], sdpa_attention.use_gqa_in_sdpa

    def note(mask, *tensors):
        layouts = [(t.shape, t.stride(), product_dtype(t)) for t in tensors]
        calls.append((threading.get_ident(), layouts, not tensors[0].any()))
        return use_gqa(mask, *tensors)

    monkeypatch.setattr(sdpa_attention, "use_gqa_in_sdpa", note)
    monkeypatch.setattr(attention_plans, "_shapes", set())
    monkeypatch.setattr(attention_plans, "_on_cudnn", {})
    if not GPU:
        monkeypatch.setattr(attention_plans, "_CUDNN_NODE", "FlashAttentionForCpu")
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION] if GPU else [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        yield calls


def train(model, lengths=LENGTHS, autocast=False):
    """The last step's gradients, and the random numbers that would come next."""
    torch.manual_seed(0)
    with moepatch.patched(backend="triton" if GPU else "reference", strict=True, disable="loss"):
        for length in lengths:
            model.zero_grad()
            ids = torch.randint(2, model.config.vocab_size, (2, length), device=DEVICE)
            with torch.autocast(DEVICE.type, torch.bfloat16, autocast):
                loss = model(ids, labels=ids).loss
            with attention_plans._planning:
                pass
            loss.backward()
    return gradients(model), torch.rand(1, device=DEVICE)


def new_model(**settings):
    return model_of(adapters=False, head_dim=64, **settings).to(HALF if GPU else torch.float32)


def on_zeros(calls):
    return [call for call in calls if call[2]]


@pytest.mark.parametrize("autocast", [False, True], ids=["plain", "autocast"])
def test_each_new_length_but_the_first_is_planned_as_the_recomputation_will_call_it(autocast, attentions):
    model = new_model().float() if autocast else new_model()
    grads, drawn = train(model, autocast=autocast)
    planned = on_zeros(attentions)
    assert [layouts[0][0][2] for _, layouts, _ in planned] == [72, 80]
    for thread, layouts, _ in planned:
        assert thread != threading.get_ident()
        assert (thread if GPU else threading.get_ident(), layouts, False) in attentions
    again, drawn_again = train(model, autocast=autocast)
    assert len(on_zeros(attentions)) == 2 and drawn == drawn_again
    assert_same_bits(grads, again)


def test_the_thread_takes_the_models_device_before_it_touches_a_stream(attentions):
    accelerator, spy = torch.get_device_module(DEVICE.type), mock.Mock()
    with (
        mock.patch.object(accelerator, "set_device", spy.set_device),
        mock.patch.object(accelerator, "stream", spy.stream),
    ):
        spy.stream.side_effect = RuntimeError
        train(new_model(), (64, 72))
    assert [call[0] for call in spy.mock_calls] == ["set_device", "stream"]


def test_tensors_without_a_batch_are_passed_on():
    q = torch.zeros(2, 8, 64)
    assert attention_plans._attend(lambda *args: args[1], None, q, q, q, None) is q


def test_a_failure_leaves_the_step_and_later_lengths_alone(attentions):
    model = new_model()
    with one_by_one(), mock.patch.object(torch, "empty_strided", side_effect=torch.OutOfMemoryError) as allocate:
        train(model)
    assert allocate.call_count == 2 and not on_zeros(attentions)
    train(model, [88])
    assert len(on_zeros(attentions)) == 1


@pytest.mark.parametrize("case", ["dropout", "no_checkpointing", "long", "other_kernel", "wrapped", "replaced_sdpa"])
def test_nothing_more_runs_where_it_could_do_harm_or_no_good(case, attentions, monkeypatch):
    settings = {"dropout": {"attention_dropout": 0.25}, "no_checkpointing": {"reentrant": None}}
    model, sdpa = new_model(**settings.get(case, {})), F.scaled_dot_product_attention
    # With dropout a CPU takes another kernel, which alone would stop the planning.
    monkeypatch.setattr(attention_plans, "_ran_on_cudnn", lambda out: case != "other_kernel")
    if case == "long":
        monkeypatch.setattr(attention_plans, "_MOST_VALUES", 64)
    elif case == "wrapped":
        functions = transformers.AttentionInterface._global_mapping
        monkeypatch.setitem(functions, "sdpa", lambda *a, stock=functions["sdpa"], **k: stock(*a, **k))
    elif case == "replaced_sdpa":
        monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *a, **k: sdpa(*a, **k))
    train(model)
    assert attentions and not on_zeros(attentions)


def test_another_kernel_is_not_taken_for_cudnn():
    q = torch.zeros(1, 2, 8, 64, dtype=HALF, device=DEVICE, requires_grad=True)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert not attention_plans._ran_on_cudnn(F.scaled_dot_product_attention(q, q, q).transpose(1, 2).contiguous())
