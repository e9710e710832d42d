"""The `quantized` group: a model trains on packed weights as stock does on their dequantised values."""

import copy
import pickle

import pytest
import torch
import transformers

import moepatch
from moepatch.hf.layer import packed
from moepatch.hf.quantized.weight import PackedWeight
from tests.machine import DEVICE, HALF
from tests.trainers import quantized
from tests.trainers.harness import (
    GROUPS,
    RELEASE,
    Recorder,
    assert_fused,
    assert_same,
    need,
    step,
    tokens,
    training_arguments,
    unreached,
)
from tests.trainers.lora import adapted, by_expert, logits, peft
from tests.trainers.quantized import FORMATS, load, packed_names, with_twin
from tests.trainers.test_replay import PARTS, assert_same_bits, counted

pytestmark = pytest.mark.elsewhere(RELEASE < (5, 17), reason="needs a recent transformers")
EXPERTS = {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"}
ATTENTION = {f"self_attn.{name}_proj.weight" for name in "qkvo"}
SKIPPED = ["lm_head", ".*self_attn"]
"""In fp32, bitsandbytes' own Linears round their weight to 16 bits in one pass and not in the other."""
FUSED = GROUPS - {"mlp"} | {"lora"}


def with_adapters(model, **settings):
    """On the experts and on q and o, so that k and v stay bare. Biases are trained too."""
    model = adapted(model, target_modules=["q_proj", "o_proj"], **settings)
    for name, parameter in model.named_parameters():
        if name.endswith(("_proj_bias", "gate.weight", "router.weight")):
            parameter.requires_grad_()
    return model


def stepped(model):
    return by_expert(model, step(model))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_stay_packed_and_decode_as_their_library_does(name, dtype, tmp_path):
    model, twin = with_twin(name, tmp_path, dtype=dtype)
    assert packed_names(model) == EXPERTS | (ATTENTION if name in ("fp8", "int4", "nvfp4") else set())
    assert list(dict(model.named_parameters())) == list(dict(twin.named_parameters()))
    for key, weight in model.named_parameters():
        if isinstance(weight, PackedWeight):
            assert weight.dtype == dtype and torch.equal(weight.clone(), twin.get_parameter(key)), key
            assert sum(part.nbytes for part in weight.parts) < weight.numel() * (1.01 if name == "fp8" else 0.7)


@pytest.mark.parametrize("name", FORMATS)
def test_every_gradient_is_stocks_and_no_expanded_weight_is_saved(name, tmp_path):
    model, twin = map(with_adapters, with_twin(name, tmp_path))
    stock, saved = stepped(twin), []
    moepatch.apply(backend="triton", strict=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        assert_same(stepped(model), stock)
    assert_fused(FUSED)
    assert not unreached(model)
    packed = [p for p in model.parameters() if isinstance(p, PackedWeight)]
    shapes = {shape for p in packed for shape in (p.shape, p.mT.shape)}
    assert not [t.shape for t in saved if type(t) is torch.Tensor and t.is_floating_point() and t.shape in shapes]


@pytest.mark.parametrize("name", ["fp8", "mxfp4"])
@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_the_model_needs_no_patch(name, implementation, tmp_path):
    """As after `revert()`: transformers' and PEFT's own code run, twice before one backward."""
    results = []
    for model in with_twin(name, tmp_path):
        model.set_experts_implementation(implementation)
        model = with_adapters(model)
        first = model(input_ids=tokens(1), labels=tokens(1)).loss
        results.append(stepped(model))
        first.backward()
        with torch.inference_mode():
            results[-1].update(logits(model))
    assert_same(*results)


def test_copies_casts_and_moves_stay_packed(tmp_path):
    model, twin = with_twin("fp8", tmp_path)
    expected, names = logits(twin), packed_names(model)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.cpu().to(DEVICE)):
        assert packed_names(other) == names
        assert_same(logits(other), expected)
    model.load_state_dict(model.state_dict())
    assert packed_names(model.to(HALF)) == names and {p.dtype for p in model.parameters()} == {HALF}
    assert_same(logits(model), logits(twin.to(HALF)))
    assert all(part.is_meta for part in model.to("meta").model.layers[0].mlp.experts.down_proj.parts)


@pytest.mark.parametrize("name", ["mxfp4", pytest.param("nf4", marks=pytest.mark.slow)])
def test_kbit_preparation_and_trainer_and_the_adapter_loads_in_plain_peft(name, tmp_path):
    model, twin = with_twin(name, tmp_path / "base", dtype=torch.bfloat16, llm_int8_skip_modules=SKIPPED)
    plain, data, recorded = (
        copy.deepcopy(twin).float(),
        [{"input_ids": row, "labels": row} for row in tokens().cpu()],
        [],
    )
    for one in (twin, model):
        one = adapted(peft.prepare_model_for_kbit_training(one))
        recorded.append(Recorder())
        arguments = transformers.TrainingArguments(**training_arguments(tmp_path, gradient_checkpointing=True))
        transformers.Trainer(one, arguments, train_dataset=data, callbacks=recorded[-1:]).train()
        moepatch.apply(backend="triton", strict=True)
    assert packed_names(model)
    assert_same(recorded[1].steps, recorded[0].steps)
    assert_fused(FUSED)
    one.save_pretrained(tmp_path / "adapter")
    moepatch.revert()
    merged = peft.PeftModel.from_pretrained(plain, tmp_path / "adapter").merge_and_unload()
    assert_same(logits(one), logits(merged))


@pytest.mark.parametrize(
    ("name", "targets"), [("fp8", ["v_proj"]), pytest.param("fp4_nested", ["q_proj", "o_proj"], marks=pytest.mark.slow)]
)
def test_layers_are_replayed_from_one_recording(name, targets, tmp_path):
    """FP8's packed o_proj is called as any Linear is. With bitsandbytes, the attention is in its own Linears."""
    plain = quantized.plain_model(name, num_hidden_layers=2)
    model, twin = (adapted(one, target_modules=targets) for one in with_twin(name, tmp_path, plain))
    stock = stepped(twin)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.enable_input_require_grads()
    moepatch.apply(backend="triton", strict=True)
    with counted("backward") as backward:
        assert_same(stepped(model), stock)
    assert backward.call_count == 2 * PARTS and len({id(call.args[0]) for call in backward.call_args_list}) == PARTS
    assert not unreached(model)


@pytest.mark.parametrize(
    ("name", "settings", "expansions"),
    [
        ("fp8", {"use_reentrant": False}, 4),
        pytest.param("mxfp4", {"use_reentrant": False}, 4, marks=pytest.mark.slow),
        pytest.param("fp8", {"use_reentrant": False, "early_stop": False}, 6, marks=pytest.mark.slow),
        pytest.param("fp8", {"use_reentrant": True}, 6, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_long_batch_expands_once_for_the_recomputation_and_the_backward(
    name, settings, expansions, tmp_path, monkeypatch
):
    """A recomputation that runs to its end has computed the activation, so its backward does not."""
    from moepatch.cuda import expand
    from moepatch.cuda.replay import program

    model, twin = map(with_adapters, with_twin(name, tmp_path))
    stock, filled, run = stepped(twin), [], program.kernel_step
    model.gradient_checkpointing_enable(settings)
    model.enable_input_require_grads()
    with moepatch.patched(backend="triton", strict=True):
        short = stepped(model)

    def counting(event, memory):
        launch = run(event, memory)
        is_of_experts = event.kernel is expand._expand_kernel and event.grid[1] > 1
        return lambda *args: filled.append(is_of_experts) or launch(*args)

    monkeypatch.setattr(expand, "_LONG_BATCH", 1)
    monkeypatch.setattr(program, "kernel_step", counting)
    moepatch.apply(backend="triton", strict=True)
    long = stepped(model)
    assert sum(filled) == expansions and not unreached(model)
    assert_same(long, stock)
    assert_same_bits(long, short)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*torch.compile:moepatch.MoepatchWarning")
def test_a_compiled_model_gives_stocks_gradients(tmp_path):
    model, twin = map(with_adapters, with_twin("fp8", tmp_path))
    stock = stepped(twin)
    moepatch.apply(backend="reference")
    torch.compiler.reset()
    model.compile(backend="aot_eager")
    assert_same(stepped(model), stock)


def test_generate(tmp_path):
    model, twin = with_twin("fp8", tmp_path)
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    stock = twin.generate(tokens(), **options)
    moepatch.apply(backend="triton", strict=True)
    assert_same(*[{"logits": torch.stack(out.logits)} for out in (model.generate(tokens(), **options), stock)])
    assert_fused(FUSED - {"lora", "loss"})
    assert not unreached(model)  # so its layers are replayed


@pytest.mark.filterwarnings("ignore:.*create_graph:moepatch.MoepatchWarning")
def test_a_second_derivative(tmp_path):
    results = []
    for model in map(with_adapters, with_twin("mxfp4", tmp_path)[::-1]):
        model.set_experts_implementation("eager")
        trained = {key: p for key, p in model.named_parameters() if p.requires_grad}
        loss = model(input_ids=tokens(), labels=tokens()).loss
        penalty = sum(grad.square().sum() for grad in torch.autograd.grad(loss, [*trained.values()], create_graph=True))
        results.append(dict(zip(trained, torch.autograd.grad(penalty, [*trained.values()]), strict=True)))
        moepatch.apply(backend="triton", disable=GROUPS - {"experts"})
    assert_same(results[1], results[0])


@pytest.mark.slow
@pytest.mark.parametrize("nested", [False, True])
def test_experts_behind_bitsandbytes_parametrization_need_no_group(nested, monkeypatch):
    parametrize = need("bitsandbytes.nn.parametrize")
    model, twin = (with_adapters(quantized.plain_model("nf4")) for _ in range(2))
    experts = [one.base_model.model.model.layers[0].mlp.experts.get_base_layer() for one in (model, twin)]
    for key in ("gate_up_proj", "down_proj"):
        parametrize.replace_parameter_4bit(experts[0], key, compress_statistics=nested)
        getattr(experts[1], key).data.copy_(getattr(experts[0], key))
    stock = stepped(twin)
    moepatch.apply(backend="triton", strict=True)
    monkeypatch.setattr(parametrize, "F", None)  # so that bitsandbytes cannot expand them
    for _ in range(2):
        assert_same(stepped(model), stock)
    assert_fused(FUSED)


@pytest.mark.slow
def test_skipped_experts_stay_plain_and_other_models_load_as_ever(tmp_path):
    quantized.plain_model("nf4").save_pretrained(tmp_path / "moe")
    dense = transformers.Qwen3Config(
        hidden_size=64, intermediate_size=64, num_hidden_layers=1, vocab_size=32, head_dim=2
    )
    transformers.Qwen3ForCausalLM(dense).save_pretrained(tmp_path / "dense")
    moepatch.apply(enable="quantized")
    skipping = quantized.four_bits("nf4", llm_int8_skip_modules=["lm_head", "experts"])
    assert not packed_names(load(tmp_path / "moe", quantization_config=skipping))
    skipping = quantized.four_bits("nf4", llm_int8_skip_modules=[*SKIPPED, "down_proj"])
    model = load(tmp_path / "moe", quantization_config=skipping)
    assert packed_names(model) == {"mlp.experts.gate_up_proj"} and not packed_names(model.dequantize())
    other = load(tmp_path / "dense", quantization_config=quantized.four_bits("nf4"))
    assert type(other.hf_quantizer).__module__.startswith("transformers.")


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        lambda state: setattr(state, "quant_type", "fp4"),
        lambda state: setattr(state, "blocksize", 128),
        lambda state: setattr(state, "dtype", torch.float16),
        lambda state: setattr(state, "shape", torch.Size([128, 64])),
        lambda state: setattr(state, "nested", False),
        lambda state: setattr(state.state2, "blocksize", 64),
        lambda state: setattr(state, "packing_format_for_cpu", True),
    ],
    ids=["type", "group", "dtype", "shape", "nesting", "outer_group", "repacked"],
)
def test_a_replay_notices_any_change_to_a_four_bit_weights_settings(change):
    kind = need("bitsandbytes").nn.Params4bit
    weight, other = (kind(torch.randn(64, 128), quant_type="nf4")._quantize(DEVICE) for _ in range(2))
    recipe, _ = packed.opened(weight)
    assert recipe.describes(other) and not recipe.describes(other.data)
    assert all(map(torch.equal, recipe.parts_of(other), packed.opened(other)[1]))
    change(other.quant_state)
    assert not recipe.describes(other)
