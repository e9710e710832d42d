"""PEFT's adapters on attention and dense MLPs."""

import contextlib
import functools
from types import MethodType

import pytest
import torch
import transformers
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import moepatch
from tests.machine import DEVICE, GPU, HALF
from tests.trainers.harness import GROUPS, assert_same, gradients, need, patches, step, tiny_model, tokens, unreached
from tests.trainers.lora import DENSE, peft, randomise

TARGETS = r".*(self_attn\..|mlp\.(gate|up|down))_proj"
LINEARS = 7
POOLED = 8


def dense_layer(**settings):
    """Of a dense family: in an MoE one, PEFT 0.21 takes the MLP's names to mean the experts."""
    return tiny_model("qwen3", num_hidden_layers=1, attention_bias=True, use_cache=False, **settings)


def adapted(model=None, **settings):
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": TARGETS, **settings})
    return randomise(peft.get_peft_model(dense_layer() if model is None else model, config))


def attention_of(model):
    return model.base_model.model.model.layers[0].self_attn


def apply():
    """The other groups would take most of the time, in the interpreter."""
    moepatch.apply(backend="triton", strict=True, disable="all", enable=["lora", "experts"])


def record(target=DENSE):
    patch = next(patch for patch in patches() if patch["target"] == target)
    return patch["calls"].get("triton", 0), patch["fallbacks"]


def seeded_step(model, autocast=False):
    torch.manual_seed(3)
    with torch.autocast(DEVICE.type, HALF, enabled=autocast):
        return step(model)


@pytest.mark.parametrize(
    "settings",
    [{}, {"lora_dropout": 0.3}, {"use_rslora": True, "rank_pattern": {"k_proj": 5}}, {"bias": "lora_only"}],
    ids=str,
)
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_every_gradient_is_stocks(settings, reentrant):
    model = dense_layer()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
    model = adapted(model, **settings)
    stock = seeded_step(model)
    apply()
    assert_same(seeded_step(model), stock)
    assert record() == (LINEARS * (1 if reentrant is None else 2), {})


def pooled_steps(model, autocast=False):
    """On a single batch, the ratio of two rounding errors is itself too noisy to judge."""
    torch.manual_seed(3)
    with torch.autocast(DEVICE.type, HALF, enabled=autocast):
        steps = [step(model, tokens(seed)) for seed in range(POOLED)]
    return {name: torch.stack([found[name] for found in steps]) for name in steps[0]}


@pytest.mark.parametrize("autocast", [False, True] if GPU else [True])  # fp16 is fused only under autocast
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_fp32_adapters_on_a_16_bit_base(autocast, dropout):
    model = adapted(dense_layer().to(HALF), lora_dropout=dropout)
    truth = pooled_steps(adapted(dense_layer().to(HALF).float(), lora_dropout=dropout))
    stock = pooled_steps(model, autocast)
    apply()
    ours = pooled_steps(model, autocast)
    assert record() == (POOLED * LINEARS, {})
    for name in truth.keys() - {"loss"}:
        assert ours[name].dtype == stock[name].dtype == torch.float32
        assert (ours[name] - truth[name]).norm() <= 1.5 * (stock[name] - truth[name]).norm(), name


def test_a_wrapper_that_only_looks_like_ms_swifts_is_called():
    model = adapted()
    factor = attention_of(model).q_proj.lora_A["default"]
    factor.forward_origin = factor.forward
    factor.forward = MethodType(lambda self, x: 2 * self.forward_origin(x), factor)
    stock = seeded_step(model)
    apply()
    assert_same(seeded_step(model), stock)
    assert record()[0] == LINEARS - 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Linear4bit", "Linear8bitLt"])
def test_a_bitsandbytes_base(kind, tmp_path):
    need("bitsandbytes")
    dense_layer().save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(**{"load_in_4bit" if kind == "Linear4bit" else "load_in_8bit": True})
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=config, device_map={"": DEVICE}, torch_dtype=torch.float32
    )
    model = adapted(model, lora_dropout=0.2)
    stock = seeded_step(model)
    apply()
    assert_same(seeded_step(model), stock)
    assert record(f"peft.tuners.lora.bnb.{kind}.forward") == (LINEARS, {})


def test_a_hook_on_the_base_layer_still_runs():
    model = adapted()
    attention_of(model).q_proj.base_layer.register_forward_hook(lambda module, args, output: output.tanh())
    stock = step(model)
    apply()
    assert_same(step(model), stock)
    assert record() == (LINEARS, {})


def _hook_a_factor(model):
    attention_of(model).q_proj.lora_A["default"].register_forward_hook(lambda module, args, output: output.tanh())
    return model


def _second_adapter(model):
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["q_proj"]))
    model.base_model.set_adapter(["default", "other"])
    return randomise(model)


@pytest.mark.parametrize(
    ("build", "words", "declined"),
    [
        (lambda: _hook_a_factor(adapted()), "hooked", 1),
        (lambda: _second_adapter(adapted()), "several adapters", 1),
        (lambda: adapted(use_dora=True), "DoRA", LINEARS),
        (lambda: adapted(lora_bias=True, target_modules=["q_proj"]), "lora_bias", 1),
    ],
    ids=["hook", "two_adapters", "dora", "lora_bias"],
)
def test_what_peft_must_run_is_quiet_even_when_strict(build, words, declined):
    model = build()
    stock = step(model)
    apply()
    assert_same(step(model), stock)
    ((reason, count),) = record()[1].items()
    assert words in reason and count == declined
    assert words in unreached(model)["base_model.model.model.layers.0.self_attn.q_proj"]


def test_other_families_keep_pefts_code():
    config = transformers.LlamaConfig(
        hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=2, vocab_size=32
    )
    model = adapted(transformers.LlamaForCausalLM(config).to(DEVICE))
    stock = step(model)
    apply()
    assert all(torch.equal(tensor, stock[name]) for name, tensor in step(model).items())
    assert record() == (0, {})


def test_disabled_and_merged_adapters():
    model = adapted().eval()

    def results():
        with model.disable_adapter():
            without = model(input_ids=tokens()).logits
        model.merge_adapter()
        merged = model(input_ids=tokens()).logits
        model.unmerge_adapter()
        return {"without": without, "merged": merged, "with": model(input_ids=tokens()).logits}

    stock = results()
    apply()
    assert_same(results(), stock)
    assert record() == (LINEARS, {})


@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_input_may_be_overwritten_where_peft_saves_a_cast(checkpointed):
    model = adapted(dense_layer().to(HALF))
    mlp = model.base_model.model.model.layers[0].mlp

    def run(overwrite):
        def block(x):
            x = x * 1
            with torch.autocast(DEVICE.type, HALF, enabled=not GPU):
                y = mlp(x)
            return (x.add_(y) if overwrite else x + y).square()

        model.zero_grad()
        x = torch.randn(5, 64, generator=torch.Generator().manual_seed(0)).to(DEVICE).to(HALF).requires_grad_()
        (checkpoint(block, x, use_reentrant=False) if checkpointed else block(x)).sum().backward()
        return gradients(mlp)

    assert_same(run(True), run(False))  # stock allows it
    apply()
    assert_same(run(True), run(False))
    assert record()[0] and not record()[1]


@pytest.mark.parametrize("hooked_in", ["forward", "backward"])
@pytest.mark.parametrize("child", ["base_layer", "lora_A.default"])
def test_a_recomputation_takes_its_forwards_path(child, hooked_in):
    model = dense_layer()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = adapted(model)
    stock = step(model)
    apply()

    def hooked(now):
        module = attention_of(model).q_proj.get_submodule(child)
        return module.register_forward_hook(lambda *_: None) if now == hooked_in else contextlib.nullcontext()

    model.zero_grad()
    with hooked("forward"):
        loss = model(input_ids=tokens(), labels=tokens()).loss
    with hooked("backward"):
        loss.backward()
    assert_same({"loss": loss.detach().cpu(), **gradients(model)}, stock)


def test_selective_checkpointing_sees_pefts_products():
    model, products = dense_layer(), [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, products)
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    model = adapted(model)
    stock = step(model)
    apply()
    assert_same(step(model), stock)
    assert not record()[0] and all("selective" in reason for reason in record()[1])


def test_with_the_fused_mlp():
    model = adapted()
    stock = step(model)
    moepatch.apply(backend="triton", strict=True, disable=GROUPS - {"experts", "mlp"})
    assert_same(step(model), stock)
    assert record() == (LINEARS, {})
