"""Fused adapters on experts give stock PEFT's numbers, in whichever form this release of transformers keeps them."""

import copy
import pickle
import re

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import moepatch
from moepatch.measure.models import use_experts_backend
from moepatch.ops.modes import LetsKernelsRun
from tests.forks import WARM
from tests.machine import DEVICE, GPU, HALF, ROOT
from tests.models import zoo
from tests.models.checks import train_step
from tests.trainers.harness import STACKED, assert_same, step, tokens, whole
from tests.trainers.lora import (
    BACKEND,
    adapted,
    apply,
    assert_adapters_fused,
    assert_left_to_peft,
    by_expert,
    counted,
    experts_of,
    logits,
    one_layer,
    peft,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(did not match|no module was matched):RuntimeWarning")
lists_only = pytest.mark.elsewhere(STACKED, reason="transformers 5 has no lists of experts")


def train(model, steps=3):
    optimizer, results = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1), []
    for index in range(steps):
        results.append(by_expert(model, step(model, tokens(index))))
        optimizer.step()
    assert all(p.grad is None for p in model.parameters() if not p.requires_grad)
    return results


@pytest.mark.parametrize(
    ("family", "backend"), [("qwen3_moe", "triton"), ("qwen3_moe", "reference"), ("gpt_oss", BACKEND)]
)
def test_three_steps(family, backend):
    stock = train(adapted(one_layer(family)))
    assert sum("experts" in name for name in stock[0]) == (16 if STACKED or family == "gpt_oss" else 24)
    apply(backend, strict=True)
    assert_same(train(adapted(one_layer(family))), stock)
    assert_adapters_fused(3, backend)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_three_steps_on_a_backend_that_declines(family):
    """On stacked experts this shows only after the wrappers have handed their factors down."""

    def build():
        model = one_layer(family)
        use_experts_backend(model, "eager")
        return adapted(model.double())

    stock = train(build())
    apply()
    with pytest.warns(moepatch.MoepatchWarning, match="float64"):
        assert_same(train(build()), stock)
    assert_left_to_peft("")


@pytest.mark.parametrize("name", zoo.cases(zoo.having("experts")))
def test_every_family(name):
    specimen = zoo.SPECIMENS[name]
    base = specimen.build()
    batch, model = specimen.batch(base), adapted(base)
    stock = by_expert(model, train_step(model, batch))
    apply(strict=True)
    assert_same(by_expert(model, train_step(model, batch)), stock)
    assert_adapters_fused(specimen.calls["experts"])


SETTINGS = {
    "gate_up_alone": {"parts": ["gate_up_proj"]},
    "down_alone": {"parts": ["down_proj"]},
    "rslora_with_a_rank_per_tensor": {
        "use_rslora": True,
        "rank_pattern": {"down_proj": 5, "up_proj": 1},
        "alpha_pattern": {"gate_up_proj": 7, "gate_proj": 2},
    },
    "gate_alone": pytest.param({"target_modules": ["gate_proj"]}, marks=lists_only),
    "up_alone": pytest.param({"target_modules": ["up_proj"]}, marks=lists_only),
    "some_experts": pytest.param({"target_modules": ["1.gate_proj", "2.up_proj", "3.down_proj"]}, marks=lists_only),
    "a_rank_and_scale_per_expert": pytest.param(
        {"rank_pattern": {"1.gate_proj": 5, "2.down_proj": 1}, "alpha_pattern": {"3.up_proj": 0}}, marks=lists_only
    ),
}


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_settings(settings):
    model = adapted(**settings)
    stock = by_expert(model, step(model))
    apply(strict=True)
    assert_same(by_expert(model, step(model)), stock)
    assert_adapters_fused(1)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_square_matrices(family):
    """Factors in the wrong order have the right shapes here, so only the numbers can tell."""
    model = adapted(one_layer(family, moe_intermediate_size=64, intermediate_size=64), ["down_proj"])
    stock = by_expert(model, step(model))
    apply(strict=True)
    assert_same(by_expert(model, step(model)), stock)
    assert_adapters_fused(1)


def test_trained_experts_under_their_adapters():
    model = adapted().requires_grad_()
    stock = by_expert(model, step(model))
    apply(strict=True)
    assert_same(by_expert(model, step(model)), stock)
    assert_adapters_fused(1)


@pytest.mark.parametrize("frozen", ["lora_A", "lora_B"])
def test_one_factor_trained_and_nothing_before_it(frozen):
    model = adapted()
    for name, parameter in model.named_parameters():
        if frozen in name or "experts" not in name:
            parameter.requires_grad_(False)
    stock = by_expert(model, step(model))
    apply(strict=True)
    assert_same(by_expert(model, step(model)), stock)
    assert_adapters_fused(1)


def test_an_adapter_changed_after_its_first_fused_call(tmp_path):
    from peft import helpers
    from peft.utils import hotswap

    other = adapted(lora_alpha=9)
    for parameter in other.parameters():
        parameter.data *= -2
    other.save_pretrained(tmp_path)

    def states():
        model = adapted()
        results = [logits(model)]
        with helpers.rescale_adapter_scale(model, 0.3):
            results.append(logits(model))
        hotswap.hotswap_adapter(model, str(tmp_path), "default", torch_device=DEVICE.type)
        return [*results, logits(model)]

    stock = states()
    assert not any(torch.allclose(stock[0]["logits"], later["logits"], atol=1e-3) for later in stock[1:])
    apply(strict=True)
    assert_same(states(), stock)
    assert_adapters_fused(3)


@pytest.mark.parametrize(("reentrant", "backend"), [(False, "triton"), (True, BACKEND)])
def test_checkpointing(reentrant, backend):
    model = adapted(one_layer(num_experts=2))
    stock = by_expert(model, step(model))
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    model.enable_input_require_grads()
    apply(backend, strict=True)
    assert_same(by_expert(model, step(model)), stock)
    # A recompute that is not reentrant stops inside the op, once that has saved its tensors, and may go uncounted.
    assert counted("lora", "calls")[backend] in ((2,) if reentrant else (1, 2))
    assert not counted("lora", "fallbacks") and not counted("experts", "fallbacks")


def block_step(block, x, function=None, rounding=torch.float32):
    out = (block if function is None else function)(x)
    out = out[0] if isinstance(out, tuple) else out
    leaves = {"x": x, **{name: p for name, p in block.named_parameters() if p.requires_grad}}
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(3)).to(rounding).to(out)
    grads = torch.autograd.grad(out, list(leaves.values()), upstream, materialize_grads=True)
    return {"out": whole(out), **{name: whole(grad) for name, grad in zip(leaves, grads, strict=True)}}


def block_of(model):
    return model.base_model.model.model.layers[0].mlp


def assert_as_exact_as_stock(family, dtype, autocast, backend, size_of_b=1.0):
    """Every token goes to every expert, so no rounding can change the routing."""
    block = block_of(adapted(one_layer(family, num_experts_per_tok=4).to(dtype), r=8))
    assert {p.dtype for p in block.parameters() if p.requires_grad} == {torch.float32}
    for name, parameter in block.named_parameters():
        if "lora_B" in name:
            parameter.data *= size_of_b
    x = torch.randn(1, 48, 64, device=DEVICE, dtype=dtype, requires_grad=True)
    truth = block_step(copy.deepcopy(block).float(), x.detach().float().requires_grad_(), rounding=dtype)
    forward = torch.autocast(DEVICE.type, dtype, enabled=autocast)(block.__call__)
    stock = block_step(block, x, forward)
    apply(backend)
    ours = block_step(block, x, forward)
    truth, stock, ours = (by_expert(block, results) for results in (truth, stock, ours))
    for name, exact in truth.items():
        assert ours[name].dtype == stock[name].dtype, name
        assert (ours[name] - exact).norm() <= 1.5 * (stock[name] - exact).norm(), name


@pytest.mark.parametrize(
    ("family", "dtype", "autocast", "backend"),
    [("qwen3_moe", torch.bfloat16, False, BACKEND), ("gpt_oss", HALF, True, "triton")],
    ids=str,
)
def test_fp32_adapters_on_a_16_bit_base(family, dtype, autocast, backend):
    assert_as_exact_as_stock(family, dtype, autocast, backend)
    assert_adapters_fused(1, backend)


def test_a_small_b_does_not_cost_a_its_gradient_in_fp16():
    """B is this small after the first steps. Without autocast nothing scales the loss."""
    with pytest.warns(moepatch.MoepatchWarning, match="underflow"):
        assert_as_exact_as_stock("qwen3_moe", torch.float16, False, BACKEND, size_of_b=1e-5)
    assert_left_to_peft("underflow")
    assert counted("experts", "calls") == ({BACKEND: 1} if STACKED else {})


@pytest.mark.parametrize("change", ["half", "requires_grad_"])
def test_fp16_stays_fused_with_adapters_in_fp16_or_frozen(change):
    model = adapted(one_layer().half())
    model = model.half() if change == "half" else model.requires_grad_(False)
    apply(strict=True)
    logits(model)
    assert_adapters_fused(1)


@pytest.mark.slow
def test_one_compiled_graph_for_every_length():
    torch.compiler.reset()
    block = block_of(adapted(one_layer(num_experts=2)))
    inputs = [torch.randn(1, length, 64, device=DEVICE, requires_grad=True) for length in (9, 17)]
    stock = [by_expert(block, block_step(block, x)) for x in inputs]
    apply("triton", strict=True)
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="inductor" if GPU else "aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_same([by_expert(block, block_step(block, x, compiled)) for x in inputs], stock)
    assert_adapters_fused(2, "triton")
    for module in block.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.set_scale("default", 2.0)
    doubled = block_step(block, inputs[0], compiled)
    moepatch.revert()
    assert_same(doubled, block_step(block, inputs[0]))
    torch.compiler.reset()


class NewTensors(TorchDispatchMode, LetsKernelsRun):
    """The sizes of the floating-point tensors that operators allocate."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        given = {t.untyped_storage().data_ptr() for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)}
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                if tensor.untyped_storage().data_ptr() not in given:
                    self.sizes.append(tensor.numel())
        return result


@pytest.mark.elsewhere(not STACKED, reason="on transformers 4 the experts' weights are stacked for each call")
def test_no_merged_weight_or_weight_gradient_is_built():
    """With these sizes nothing else has as many elements as a weight, or as one expert's part of it."""
    block = block_of(adapted(one_layer(hidden_size=56, moe_intermediate_size=40, num_experts=3)))
    x = torch.randn(1, 5, 56, device=DEVICE, requires_grad=True)
    sizes = {matrices * 56 * 40 for matrices in (1, 2, 3, 6)}

    def tensors_like_a_weight():
        with NewTensors() as made:
            block_step(block, x)
        return sum(size in sizes for size in made.sizes)

    assert tensors_like_a_weight() >= 4
    apply("triton", strict=True)
    assert tensors_like_a_weight() == 0
    assert_adapters_fused(1, "triton")


def test_disabled_merged_and_switched_adapters():
    def states():
        model = adapted()
        results = [logits(model)]
        with model.disable_adapter():
            results.append(logits(model))
        model.merge_adapter()
        results.append(logits(model))
        with model.disable_adapter():  # unmerges, inside the first call
            results.append(logits(model))
        results.append(logits(model))
        model.add_adapter("attention", peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False))
        model.set_adapter("attention")
        return [*results, logits(model)]

    stock = states()
    assert_same(stock[1], logits(one_layer()))
    assert not torch.allclose(stock[0]["logits"], stock[1]["logits"], atol=1e-3)
    apply(strict=True)
    assert_same(states(), stock)
    assert counted("lora", "calls") == {BACKEND: 2}
    assert counted("experts", "calls") == {BACKEND: 6 if STACKED else 5}


def test_copies_pickles_and_the_state_dict_show_no_trace():
    model = adapted()
    names, stock = set(model.state_dict()), logits(model)
    forward = peft.tuners.lora.ParamWrapper.forward
    apply(strict=True)
    step(model)
    assert set(model.state_dict()) == names
    pickled = pickle.dumps(model.base_model.model)
    assert b"moepatch" not in pickled
    assert_same([logits(copy.deepcopy(model)), logits(pickle.loads(pickled))], [stock, stock])
    assert_adapters_fused(3)
    moepatch.revert()
    assert peft.tuners.lora.ParamWrapper.forward is forward


MERGE = """
import sys

sys.modules["moepatch"] = None
import peft, torch, transformers

for folder in sys.argv[1:]:
    base = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/base")
    model, ids = peft.PeftModel.from_pretrained(base, f"{folder}/adapter"), torch.load(f"{folder}/ids.pt")
    with torch.no_grad():
        results = [{"logits": model(ids).logits}, {"logits": model.merge_and_unload()(ids).logits}]
    torch.save(results, f"{folder}/logits.pt")
"""


@pytest.mark.slow
def test_train_patched_then_merge_in_a_process_without_moepatch(tmp_path):
    apply(strict=True)
    patched = {}
    for family, count in [("qwen3_moe", "num_experts"), ("gpt_oss", "num_local_experts")]:
        folder, base = tmp_path / family, one_layer(family, **{count: 8})
        base.save_pretrained(folder / "base")
        model = adapted(base)
        before = [whole(p) for p in experts_of(model).parameters() if p.requires_grad]
        train(model, 1)
        after = [whole(p) for p in experts_of(model).parameters() if p.requires_grad]
        assert not all(map(torch.equal, before, after))
        patched[folder] = logits(model.eval())
        model.save_pretrained(folder / "adapter")
        torch.save(tokens().cpu(), folder / "ids.pt")
    assert_adapters_fused(4)
    WARM.succeed("-c", MERGE, *patched)
    for folder, ours in patched.items():
        assert_same([ours, ours], torch.load(folder / "logits.pt"))


@pytest.mark.slow
def test_the_example(tmp_path):
    arguments = ["--steps", 4, "--length", 16, "--rank", 4, "--output", tmp_path]
    output = WARM.succeed(ROOT / "examples" / "lora.py", *arguments, MOEPATCH_BACKEND=BACKEND, MOEPATCH_STRICT=1)
    first, last = map(float, re.search(r"loss (\S+) -> (\S+)", output).groups())
    assert last < first
    assert re.search(rf"^lora +\S+ +12 +{BACKEND}$", output, re.M), output
    assert "original code" not in output
    saved = load_file(tmp_path / "adapter_model.safetensors")
    assert any(tensor.any() for name, tensor in saved.items() if "experts" in name and "lora_B" in name)
