"""Whoever intercepts the code that a patch bypasses gets to see it run. Whoever changes no arithmetic does not."""

import contextlib
import functools
import importlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode
from transformers import activations

import moepatch
from tests.machine import DEVICE
from tests.models.zoo import SPECIMENS, cases
from tests.stock.harness import QWEN, assert_as_stock, assert_same, block, differs, model, module_step, randn
from tests.trainers.harness import GROUPS, STACKED, calls, patches, step, tiny_model, unreached

qwen = importlib.import_module(QWEN)
ALL = GROUPS - {"mlp"}
WARN = ALL - {"loss"}
EXPERTS = "model.layers.0.mlp.experts" if STACKED else "model.layers.0.mlp"
ROUTER = {"router"} if STACKED else {"experts"}
"""On transformers 4 the block routes, and its patch is that of the experts."""
SILU = type(activations.ACT2FN["silu"])


def coarse(weight):
    return weight + ((weight * 8).round() / 8 - weight).detach()


def wrapped(holder, name, change):
    """As libraries do it: under the original's name."""
    original = getattr(holder, name)
    return mock.patch.object(holder, name, functools.wraps(original)(lambda *a, **k: change(original(*a, **k))))


def quantised_linear():
    linear = F.linear
    return mock.patch.object(F, "linear", lambda x, weight, bias=None: linear(x, coarse(weight), bias))


def interleaved_rotation():
    from transformers.models.glm import modeling_glm

    return mock.patch.object(qwen, "rotate_half", modeling_glm.rotate_half)


def compiled_rotation():
    @torch.compiler.disable
    def rotate_half(x):
        return x.flip(-1)

    return mock.patch.object(qwen, "rotate_half", rotate_half)


def rotation_defined_in_the_module():
    defined = {}
    exec("def rotate_half(x): return x.flip(-1)", vars(qwen), defined)
    return mock.patch.object(qwen, "rotate_half", defined["rotate_half"])


class Quantise(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        args = (args[0], coarse(args[1]), *args[2:]) if function is F.linear else args
        return function(*args, **(kwargs or {}))


class HalveSilu(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        return result / 2 if operator is torch.ops.aten.silu.default else result


def hook_on_all_modules():
    return nn.modules.module.register_module_forward_hook(lambda m, a, out: out / 2 if isinstance(m, SILU) else None)


def half(tensor):
    return tensor / 2


# The interception, the groups that must give way to it, and words of their warning.
CASES = {
    "F.linear": (quantised_linear, {"experts"} | ROUTER, "has replaced torch.nn.functional.linear"),
    "F.silu": (lambda: mock.patch.object(F, "silu", F.relu), {"experts"}, "has replaced torch.nn.functional.silu"),
    "SiLU.forward": (lambda: wrapped(SILU, "forward", half), {"experts"}, f"has replaced {SILU.__name__}.forward"),
    "F.softmax": (lambda: wrapped(F, "softmax", torch.square), ROUTER, "has replaced torch.nn.functional.softmax"),
    "torch.rsqrt": (lambda: wrapped(torch, "rsqrt", half), {"rms_norm"}, "has replaced torch.rsqrt"),
    "Tensor.mean": (lambda: wrapped(torch.Tensor, "mean", half), {"rms_norm"}, "has replaced Tensor.mean"),
    "another family's rotate_half": (interleaved_rotation, {"rope"}, f"has replaced {QWEN}.rotate_half"),
    "under a decorator of torch's": (compiled_rotation, {"rope"}, f"has replaced {QWEN}.rotate_half"),
    "run in the module": (rotation_defined_in_the_module, {"rope"}, f"has replaced {QWEN}.rotate_half"),
    "function mode": (Quantise, WARN if STACKED else WARN - {"router"}, "Quantise, a mode from"),
    "dispatch mode": (HalveSilu, WARN if STACKED else WARN - {"router"}, "HalveSilu, a mode from"),
    "hook on all modules": (hook_on_all_modules, {"experts"}, "a hook on all modules"),
}
if not STACKED:
    CASES["Linear.forward"] = (lambda: wrapped(nn.Linear, "forward", half), {"experts"}, "has replaced Linear.forward")
AT_THE_HEAD = ("F.linear", "Linear.forward", "function mode", "dispatch mode", "hook on all modules")
WHOLE_BLOCK = ("F.softmax", "function mode", "dispatch mode")


@pytest.mark.parametrize("case", CASES)
def test_an_interception_is_not_bypassed_and_the_kernels_return_after_it(case):
    intercept, gives_way, words = CASES[case]
    plain = step(model())

    def program():
        with intercept():
            return step(model())

    fused = ALL - gives_way - ({"router"} if not STACKED and case in WHOLE_BLOCK else set())
    fused -= {"loss"} if case in AT_THE_HEAD else set()  # quietly
    assert differs(assert_as_stock(program, fused=fused, warned=gives_way, words=words, disable="mlp"), plain)
    assert_same(step(model()), plain)
    assert set(calls()) == ALL


def test_a_function_that_was_replaced_before_apply():
    with mock.patch.object(F, "silu", F.relu):
        fused, warned = GROUPS - {"experts", "mlp"}, {"experts", "mlp"}
        assert_as_stock(lambda: step(tiny_model()), fused=fused, warned=warned, words="functional.silu")


def test_a_forward_on_an_activation():
    def program():
        built = tiny_model()
        for module in built.modules():
            if isinstance(module, SILU):
                module.forward = F.relu
        return step(built)

    assert_as_stock(program, fused=GROUPS - {"experts", "mlp"}, warned={"experts", "mlp"}, words="on the instance")


@pytest.mark.elsewhere(not STACKED, reason="transformers 4 has no experts backends")
@pytest.mark.parametrize("level", ["backend", "helper"])
def test_a_replaced_experts_backend(level):
    from transformers.integrations import moe

    def program():
        stock = moe.ALL_EXPERTS_FUNCTIONS["batched_mm"]
        mine = mock.patch.dict(moe.ALL_EXPERTS_FUNCTIONS._global_mapping, batched_mm=lambda *args: stock(*args) / 2)
        with mine if level == "backend" else wrapped(moe, "_batched_linear", half):
            return module_step(block(backend="batched_mm"))

    assert_as_stock(program, fused={"router"}, warned={"experts"}, words="has replaced")


@pytest.mark.parametrize("name", cases(["qwen3_next"]))
def test_the_activation_of_a_gated_norm(name):
    def program():
        norm = next(m for m in SPECIMENS[name].build().modules() if type(m).__name__.endswith("NormGated"))
        x = randn(5, len(norm.weight))
        with mock.patch.object(F, "silu", F.relu):
            return {"out": norm(x, x.flip(0)).detach()}

    assert_as_stock(program, fused=(), warned={"rms_norm"}, words="functional.silu")


@pytest.mark.parametrize("replaced", ["linear", "cross_entropy"])
def test_the_loss_gives_way_too(replaced):
    def program():
        with wrapped(F, replaced, half):
            return step(model(num_hidden_layers=0))

    assert_as_stock(program, fused={"rms_norm"}, warned={"loss"}, words=f"functional.{replaced}", enable="loss")


def test_flop_counts_include_the_experts():
    def program():
        with FlopCounterMode(display=False) as counter:
            results = step(model())
        return {**results, "flops": counter.get_total_flops()}

    warned = WARN if STACKED else GROUPS - {"router", "loss"}  # the experts of a list are dense MLPs
    assert_as_stock(program, fused=(), warned=warned, words="FlopCounterMode")


def test_flop_counts_of_the_backward_alone():
    def program():
        out = block()(randn(1, 7, 64).requires_grad_())
        with FlopCounterMode(display=False) as counter:
            (out[0] if isinstance(out, tuple) else out).sum().backward()
        return {"out": out[0].detach(), "flops": counter.get_total_flops()}

    assert_as_stock(program, fused={"experts", "router"}, warned={"experts", "router"}, words="in a backward pass")


def save_products(context, operator, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if operator is torch.ops.aten.mm.default else CheckpointPolicy.PREFER_RECOMPUTE


HARMLESS = {
    "default device": lambda: torch.device(DEVICE),
    "offloading": torch.autograd.graph.save_on_cpu,
    "profiler": lambda: torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]),
    "anomaly detection": lambda: torch.autograd.set_detect_anomaly(True),
    "selective checkpointing": contextlib.nullcontext,
}


@pytest.mark.parametrize("case", HARMLESS)
def test_what_changes_no_arithmetic_stays_fused(case):
    def program():
        built, ids = model(), torch.arange(2, 9, device=DEVICE)[None]
        if case == "selective checkpointing":
            contexts = functools.partial(create_selective_checkpoint_contexts, save_products)
            built.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
        with HARMLESS[case]():
            return step(built, ids)

    assert_as_stock(program, fused=ALL)


def test_compiled_code_notices_a_replaced_function():
    norm, x = model().model.norm, randn(3, 64)
    plain = norm(x)
    moepatch.apply(backend="triton")
    torch.compiler.reset()
    compiled = torch.compile(norm, fullgraph=True, backend="aot_eager")
    assert_same({"out": compiled(x)}, {"out": plain})
    rsqrt = torch.rsqrt
    with mock.patch.object(torch, "rsqrt", lambda x: rsqrt(x) / 2), pytest.warns(moepatch.MoepatchWarning):
        assert_same({"out": compiled(x)}, {"out": plain / 2})
    assert_same({"out": compiled(x)}, {"out": plain})
    assert calls() == {"rms_norm": 2}


def test_status_goes_by_what_ran():
    built = model()
    experts = built.get_submodule(EXPERTS)

    class Logged(type(experts)):
        context = contextlib.nullcontext

        def forward(self, *args):
            with type(self).context():
                return super().forward(*args)

    experts.__class__ = Logged
    moepatch.apply(backend="triton")
    assert "overrides forward" in unreached(built)[EXPERTS]
    step(built)
    assert calls()["experts"] == 1 and not unreached(built)
    Logged.context = quantised_linear
    with pytest.warns(moepatch.MoepatchWarning):
        step(built)
    assert calls()["experts"] == 1
    assert list(unreached(built)) == [EXPERTS] and "functional.linear" in unreached(built)[EXPERTS]
    assert [sum(p["fallbacks"].values()) for p in patches() if p["fallbacks"]] == [1]
