"""Every MoE architecture of the installed transformers, found by reading it, against unpatched eager code."""

import importlib
import inspect
import warnings
from unittest import mock

import pytest
import torch

import moepatch
from moepatch.cuda.replay.recording import Recording
from moepatch.hf.discovery import targets_in
from moepatch.measure.models import use_experts_backend
from moepatch.measure.parity import compare_step
from tests.machine import DEVICE, GPU
from tests.models import architectures, zoo
from tests.models.checks import assert_parity, assert_same, calls, take_gradients, train_step
from tests.models.zoo import only

KINDS = {
    "deepseek_v3": "a sigmoid router with groups",
    "minimax_m2": "a sigmoid router whose bias is an argument",
    "deepseek_v2": "a softmax router with groups",
    "deepseek_v4": "a clamp before the activation, sqrt-softplus scores and hash layers",
    "step3p7": "a cap after the activation",
    "minimax_m3_vl": "gpt-oss's gate, not interleaved",
    "gemma4": "GELU",
    "nemotron_h": "squared ReLU without a gate",
    "aria": "transposed weights",
    "inkling2": "a gate of its own",
    "muse_spark": "a norm after the experts",
    "ergo": "a norm for each expert, after experts without a gate",
    "llama4": "scores that weigh the input",
    "dbrx": "flat weights",
}
pytestmark = only(">=5.17", "the tiny models need its config classes")


def ran(report):
    """The backends of each group that was called."""
    found = {}
    for patch in report["patches"]:
        for backend in patch["calls"]:
            found.setdefault(patch["group"], set()).add(backend)
    return found


def test_each_is_tested_here_or_named_as_unsupported():
    assert set(architectures.all_moe_modules()) == {*architectures.names(), *architectures.UNSUPPORTED}


@pytest.mark.parametrize("name", architectures.names())
def test_output_and_every_gradient(name):
    """The interpreter is slow, so without a GPU it runs whole models of each kind, and the others' experts alone."""
    backend = "triton" if GPU or name in KINDS else "reference"
    model = architectures.build(name)
    batch = architectures.batch(name, model)
    experts = [module for module in model.modules() if type(module).__name__.endswith("Experts")]
    with moepatch.patched(strict=True):
        moepatch.attach(model)
        step = compare_step(model, batch, backend=backend)
    assert_parity(step)
    assert step.status["problems"] == []
    assert [patch for patch in step.status["patches"] if patch["group"] == "experts" and patch["fallbacks"]] == []
    assert [module for module in step.status["unreached"] if module["type"].endswith("Experts")] == []
    assert "experts" in ran(step.status) and set().union(*ran(step.status).values()) == {backend}
    assert any(grad.any() for key, grad in step.gradients.items() if ".experts." in key or "_experts." in key)
    if backend != "triton":
        assert_experts_alone(next(module for module in experts if hasattr(module, "is_transposed")))


def test_the_layer_group_on_every_architecture():
    """In one test, since each `apply()` reads every layer again. Adapters on attention bring in the other two steps."""
    peft = pytest.importorskip("peft")
    runs = {}
    for name in architectures.names():
        model = architectures.build(name)
        plain = [key for key, module in model.named_modules() if type(module) is torch.nn.Linear]
        if targets := [key for key in plain if key.endswith(("attn.q_proj", "attn.v_proj", "attn.o_proj"))]:
            config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
            peft.inject_adapter_in_model(config, model).requires_grad_()
        batch = architectures.batch(name, model)
        torch.manual_seed(0)  # some routers sample
        runs[name] = model, batch, train_step(model, batch)
    moepatch.apply(disable="all", enable="layer,rms_norm,rope,lora,experts", backend="triton" if GPU else "reference")
    for model, batch, stock in runs.values():
        torch.manual_seed(0)
        assert_same(train_step(model, batch), stock)
    patches = [patch for patch in moepatch.status().to_dict()["patches"] if patch["group"] == "layer"]
    ran = {patch["target"].split(".")[-2] for patch in patches if patch["calls"]}
    for family in ("Qwen3Moe", "Qwen3VLMoeText", "Qwen3Next", "Qwen3_5Moe", "GptOss", "Mixtral", "DeepseekV3"):
        assert {f"{family}Attention", f"{family}DecoderLayer"} <= ran
    assert [patch for patch in patches if "failed" in (patch["reason"] or "")] == []


REPLAYED = ["qwen3_moe", "qwen3_vl_moe", "qwen3_5_moe", "qwen3_next", "gpt_oss", "mixtral", "deepseek_v3", "glm4_moe"]


@pytest.mark.filterwarnings("ignore::moepatch.MoepatchWarning")
def test_replays_under_checkpointing():
    """The interpreter is slow, so without a GPU only the families whose MoE part must be replayed."""
    runs = {}
    for name in architectures.names() if GPU else [*REPLAYED, "inkling"]:  # whose projections are apart
        model = architectures.build(name)
        if model.supports_gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
            batch = architectures.batch(name, model)
            torch.manual_seed(0)
            runs[name] = model, batch, train_step(model, batch)
    moepatch.apply(disable="loss", backend="triton")
    for name, (model, batch, stock) in runs.items():
        torch.manual_seed(0)
        with mock.patch.object(Recording, "backward", autospec=True, side_effect=Recording.backward) as replay:
            assert_same(train_step(model, batch), stock)
        reasons = [module["reason"] for module in moepatch.status(model).to_dict()["unreached"]]
        assert not [reason for reason in reasons if "recording it raised" in reason], name
        if name in REPLAYED:
            assert replay.called and not [reason for reason in reasons if "one by one" in reason], name


def assert_experts_alone(experts):
    hidden = experts.down_proj.shape[2 if experts.is_transposed else 1]
    x = torch.randn(5, hidden, device=DEVICE, requires_grad=True)
    scores, ids = torch.rand(5, len(experts.down_proj), device=DEVICE).topk(2)
    scores, upstream = scores.requires_grad_(), torch.randn_like(x)

    def run():
        out = experts(x, ids, scores)
        grads = torch.autograd.grad(out, [x, scores, *experts.parameters()], upstream)
        return dict(enumerate([out, *grads]))

    moepatch.revert()
    with moepatch.patched(disable="all", enable="experts", backend="triton", strict=True):
        fused = run()
        assert ran(moepatch.status().to_dict()) == {"experts": {"triton"}}
    use_experts_backend(experts, "eager")
    assert_same(fused, run())


@pytest.mark.parametrize("name", architectures.cases(KINDS))
def test_each_kind_under_the_eager_implementation_and_checkpointing(name):
    model = architectures.build(name)
    batch = architectures.batch(name, model)
    use_experts_backend(model, "eager")
    stock = train_step(model, batch)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    moepatch.apply(disable="all", enable="experts", backend="reference", strict=True)
    assert_same(train_step(model, batch), stock)
    assert calls("experts")


@pytest.mark.parametrize("name", architectures.cases(["gemma4", "nemotron_h", "inkling2", "ergo", "llama4", "aria"]))
def test_lora_on_each_kind(name):
    peft = pytest.importorskip("peft")
    model = architectures.build(name)
    batch = architectures.batch(name, model)
    stacked = {
        ".".join(key.split(".")[-2:]) for key, p in model.named_parameters() if p.ndim == 3 and ".experts." in key
    }
    config = peft.LoraConfig(r=3, target_modules=[], target_parameters=sorted(stacked), init_lora_weights=False)
    model = peft.inject_adapter_in_model(config, model)
    stock = train_step(model, batch)
    moepatch.apply(disable="all", enable="experts,lora", backend="triton", strict=True)
    assert_same(train_step(model, batch), stock)
    assert calls("lora") == calls("experts") > 0


@pytest.mark.parametrize("name", architectures.cases(["gemma4", "nemotron_h", "inkling2", "ergo", "llama4", "dbrx"]))
def test_each_kind_of_experts_compiles_as_one_graph(name):
    model = architectures.build(name)
    block = next(module for module in model.modules() if "experts" in module._modules)
    module, seen = block if name == "llama4" else block.experts, []
    handle = module.register_forward_pre_hook(lambda _, args: seen.extend(arg.detach() for arg in args))
    model(**architectures.batch(name, model))
    handle.remove()
    x, *routing = seen[:3]

    def run(function):
        out = function(x.requires_grad_(), *routing)
        out = out[0] if isinstance(out, tuple) else out
        out.square().sum().backward()
        grad, x.grad = x.grad, None
        return {"out": out, "x": grad, **take_gradients(module)}

    stock = run(module)
    moepatch.apply(disable="all", enable="experts", backend="triton", strict=True)
    torch.compiler.reset()
    assert_same(run(torch.compile(module, fullgraph=True, backend="aot_eager")), stock)
    assert calls("experts") == 1


@pytest.mark.parametrize("name", sorted(set(architectures.UNSUPPORTED) - {"step3p7"}))  # whose own loop is known
def test_unsupported_experts_have_a_patch_that_warns(name):
    module = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    unfused = {f"{module.__name__}.{attribute}" for attribute in targets_in(inspect.getsource(module)).unfused}
    patches = moepatch.apply(strict=True).to_dict()["patches"]
    reasons = {patch["reason"] for patch in patches if patch["target"] in unfused}
    assert reasons == {"its code is not one that moepatch knows"}


def test_a_model_whose_experts_run_unfused_warns_once_and_raises_when_strict():
    import transformers

    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "kv_channels": 8, "num_key_value_heads": 1}
    model = transformers.JetMoeForCausalLM(transformers.JetMoeConfig(num_hidden_layers=2, **sizes)).to(DEVICE)
    ids = torch.arange(6, device=DEVICE)[None]
    stock = model(ids).logits
    moepatch.apply(backend="reference")
    assert {module["type"] for module in moepatch.status(model).to_dict()["unreached"]} >= {"JetMoeParallelExperts"}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            torch.testing.assert_close(model(ids).logits, stock)
    (message,) = [str(warning.message) for warning in caught if warning.category is moepatch.MoepatchWarning]
    assert "JetMoeParallelExperts.forward runs the original code" in message
    moepatch.apply(strict=True)
    with pytest.raises(moepatch.FallbackError, match="JetMoeParallelExperts"):
        model(ids)
    with pytest.raises(moepatch.PatchError, match="not one that moepatch knows"):
        moepatch.attach(model)


@pytest.mark.parametrize("name", architectures.cases(["deepseek_v3", "dbrx"]))
def test_two_blocks_compile_with_dynamic_shapes(name):
    """Their routers, experts and shared MLPs all have settings that are floats."""
    block = next(module for module in architectures.build(name).modules() if "experts" in module._modules)
    x = torch.randn(2, 5, zoo.HIDDEN, device=DEVICE)

    def twice(x):
        return block(block(x)).square().sum()

    twice(x).backward()
    stock = take_gradients(block)
    moepatch.apply(backend="triton", strict=True)
    torch.compiler.reset()
    torch.compile(twice, fullgraph=True, dynamic=True, backend="aot_eager")(x).backward()
    assert_same(take_gradients(block), stock)
    assert calls("experts") == 2


def llama4_block():
    block = next(module for module in architectures.build("llama4").modules() if "experts" in module._modules)
    return block, torch.randn(2, 3, block.hidden_dim, device=DEVICE)


@architectures.needs("llama4")
@pytest.mark.parametrize("watched", ["experts", "experts.act_fn", "router"])
def test_a_hook_in_llama4s_block_sees_stocks_tensors(watched):
    (block, x), seen = llama4_block(), []
    block.get_submodule(watched).register_forward_hook(lambda _, args, output: seen.append(args[0]))
    stock = block(x)[0]
    moepatch.apply(disable="all", enable="experts", backend="reference")
    with pytest.warns(moepatch.MoepatchWarning, match="hook") as caught:
        assert torch.equal(block(x)[0], stock)
    assert len(caught) == 1 and torch.equal(*seen)


@architectures.needs("llama4")
def test_llama4s_experts_say_so_when_another_block_calls_them_densely():
    block, x = llama4_block()
    moepatch.apply(backend="reference", strict=True)
    with pytest.raises(moepatch.FallbackError, match="every token to every expert"):
        block.experts(x.flatten(0, 1).repeat(block.num_experts, 1))


@architectures.needs("llama4")
def test_attach_reaches_llama4s_experts_under_accelerates_hooks():
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    block, x = llama4_block()
    add_hook_to_module(block.experts, AlignDevicesHook(DEVICE))
    stock = block(x)[0]
    moepatch.apply(backend="reference", strict=True)
    moepatch.attach(block)
    torch.testing.assert_close(block(x)[0], stock)
    assert calls("experts") == 1
