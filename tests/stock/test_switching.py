"""Whatever changes between a checkpointed forward and its backward, or in another thread, breaks no step."""

import contextlib
import sys
import threading
import types
import warnings

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import moepatch
from moepatch.hf.layer import joins
from moepatch.patching import bodies
from tests.stock.harness import QWEN, assert_same, first, model, randn
from tests.trainers.harness import GROUPS, STACKED, calls, gradients, step, tokens
from tests.trainers.lora import adapted, logits


class Observer(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def hooked_activations(built):
    hooks = [m.register_forward_hook(lambda *_: None) for n, m in built.named_modules() if n.endswith("act_fn")]
    yield
    for hook in hooks:
        hook.remove()


def checkpointed():
    built = model(num_hidden_layers=2, mlp_only_layers=[0])
    built.gradient_checkpointing_enable({"use_reentrant": False})
    return built


def loss_of(built):
    return built(input_ids=tokens(), labels=tokens()).loss


@pytest.fixture(scope="module")
def stock():
    built = checkpointed()
    loss_of(built).backward()
    return gradients(built)


@pytest.mark.filterwarnings("ignore::moepatch.MoepatchWarning")
@pytest.mark.parametrize("during", ["forward", "backward"])
@pytest.mark.parametrize("watcher", ["function mode", "flop counter", "hooks"])
def test_a_watcher_of_one_pass_alone(watcher, during, stock):
    built = checkpointed()
    watchers = {
        "function mode": Observer(),
        "flop counter": FlopCounterMode(display=False),
        "hooks": hooked_activations(built),
    }
    moepatch.apply(backend="triton", disable=["rms_norm", "rope"])
    with watchers[watcher] if during == "forward" else contextlib.nullcontext():
        loss = loss_of(built)
    with watchers[watcher] if during == "backward" else contextlib.nullcontext():
        loss.backward()
    assert_same(gradients(built), stock)
    assert calls()["experts"] == (0 if during == "forward" else 2)


def test_a_backward_after_the_end_of_patched(stock):
    built, forward = checkpointed(), sys.modules[QWEN].Qwen3MoeRMSNorm.forward
    with moepatch.patched(backend="triton", strict=True):
        loss = loss_of(built)
        assert set(calls()) == GROUPS
    loss.backward()
    assert_same(gradients(built), stock)
    assert sys.modules[QWEN].Qwen3MoeRMSNorm.forward is forward
    assert not moepatch.status().to_dict()["environment"]["applied"]


def test_a_backward_after_apply(stock):
    built = checkpointed()
    loss = loss_of(built)
    moepatch.apply(backend="triton", strict=True)
    loss.backward()
    assert_same(gradients(built), stock)
    assert not calls()


def test_applying_and_reverting_in_another_thread():
    built, errors, done = adapted(model()), [], threading.Event()
    layer = built.get_submodule("base_model.model.model.layers.0")
    x, tables = randn(1, 3, 64), (randn(1, 3, layer.self_attn.head_dim),) * 2

    def forward():
        with torch.no_grad():
            return {"out": first(layer(x, attention_mask=None, position_embeddings=tables))}

    def work():
        try:
            while not done.is_set():
                assert_same(forward(), expected)
        except Exception as error:
            errors.append(error)

    expected, interval, thread = forward(), sys.getswitchinterval(), threading.Thread(target=work)
    with warnings.catch_warnings():
        warnings.simplefilter("error", moepatch.MoepatchWarning)
        sys.setswitchinterval(1e-5)
        thread.start()
        try:
            for _ in range(25):
                with moepatch.patched(backend="reference", strict=True):
                    pass
        finally:
            done.set()
            thread.join()
            sys.setswitchinterval(interval)
    assert not errors


@pytest.mark.elsewhere(not STACKED, reason="transformers 4 puts no part off")
def test_a_revert_after_a_layer_has_put_off_its_first_part(monkeypatch):
    built, put_off, reverts = model(), joins.put_off, []
    stock = logits(built)
    monkeypatch.setattr(joins, "put_off", lambda *args: reverts.append(moepatch.revert()) or put_off(*args))
    moepatch.apply(backend="reference")
    assert_same(logits(built), stock)
    assert reverts


def test_a_revert_in_the_middle_of_a_call():
    """Where a switch of threads does the most harm: after PEFT's wrapper has handed its adapter down."""
    built = adapted(model())
    stock = step(built)
    experts = built.get_submodule("base_model.model.model.layers.0.mlp.experts")

    def revert(module, args):
        moepatch.revert()

    revert.__module__ = "moepatch.routing.test"  # so that it does not count as a listener
    getattr(experts, "get_base_layer", lambda: experts)().register_forward_pre_hook(revert)
    moepatch.apply(backend="reference")
    assert_same(step(built), stock)


def test_a_forward_that_was_captured_before_apply_or_is_called_on_another_object():
    norm, x = model().model.norm, randn(3, 64)
    captured, expected = type(norm).forward, {"out": norm(x)}
    moepatch.apply(backend="triton", strict=True)
    assert_same({"out": captured(norm, x)}, expected)
    assert_same({"out": captured(types.SimpleNamespace(weight=norm.weight, variance_epsilon=1e-6), x)}, expected)
    assert calls() == {"rms_norm": 2}


def test_a_redirected_function_runs_in_a_process_that_has_patched_nothing(monkeypatch):
    """Its code gets there through dill or cloudpickle."""
    norm, x = model().model.norm, randn(3, 64)
    original = type(norm).forward
    with moepatch.patched(backend="triton"):
        copied = types.FunctionType(original.__code__, original.__globals__)
    monkeypatch.delitem(bodies.BODIES, f"{QWEN}.Qwen3MoeRMSNorm.forward")
    assert torch.equal(copied(norm, x), norm(x))
