"""The `layer` group: steps that span the modules of a decoder layer, and how they step down to those modules."""

import copy
from collections import Counter

import pytest
import torch

import moepatch
from tests.machine import DEVICE, HALF
from tests.trainers.harness import assert_same, gradients, patches, step, tiny_model, tokens, unreached
from tests.trainers.lora import peft, randomise

LAYER = "model.layers.0"
ATTENTION = f"{LAYER}.self_attn"
INSIDE = ["layer", "rms_norm", "rope", "lora", "experts"]
"""The groups that the steps concern. The others would take most of the time, in the interpreter."""
ALL_STEPS = {"Qwen3MoeDecoderLayer": 2, "Qwen3MoeAttention": 3}


def dense_layer(**settings):
    return tiny_model(**{"num_hidden_layers": 1, "attention_bias": True, "use_cache": False, **settings})


def adapted(model=None, targets=r".*self_attn\.._proj", **settings):
    """With its own module names, and with every weight trained."""
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=targets, **settings)
    return randomise(peft.inject_adapter_in_model(config, model or dense_layer())).requires_grad_()


def apply(*without, backend="triton"):
    moepatch.apply(backend=backend, strict=True, disable="all", enable=set(INSIDE) - set(without))


def steps(key="calls"):
    """By class."""
    rows = [patch for patch in patches() if patch["group"] == "layer" and patch[key]]
    return {patch["target"].split(".")[-2]: sum(patch[key].values()) for patch in rows}


def calls_by_group():
    counts = Counter()
    for patch in patches():
        counts[patch["group"]] += sum(patch["calls"].values())
    return +counts


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("frozen", [False, True], ids=["all trained", "adapters alone"])
def test_every_gradient_is_stocks_and_each_group_counts_its_calls(frozen, reentrant):
    model = dense_layer()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
    for name, parameter in adapted(model).named_parameters():
        parameter.requires_grad_("lora_" in name or not frozen)
    stock, passes = step(model), 1 if reentrant is None else 2
    apply()
    assert_same(step(model), stock)
    assert (steps(), steps("fallbacks")) == ({name: count * passes for name, count in ALL_STEPS.items()}, {})
    assert calls_by_group() == {"layer": 5 * passes, "rms_norm": 4 * passes + 1, "rope": passes, "lora": 4 * passes}
    assert not any(name.startswith(ATTENTION) or name == LAYER for name in unreached(model))


@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], ["o_proj"], ["lm_head"]], ids=" ".join)
def test_some_projections_have_no_adapter(targets):
    model = adapted(targets=targets)
    stock = step(model)
    apply()
    assert_same(step(model), stock)
    assert steps() == {**ALL_STEPS, "Qwen3MoeAttention": 1 + (targets != ["lm_head"])}
    assert steps("fallbacks") == {}


@pytest.mark.parametrize(("group", "left"), [("rms_norm", (0, 2)), ("rope", (2, 2)), ("lora", (2, 1))])
def test_a_group_that_is_off_runs_stocks_code(group, left):
    model = adapted()
    stock = step(model)
    apply(group)
    assert_same(step(model), stock)
    assert steps() == +Counter(dict(zip(ALL_STEPS, left, strict=True)))
    assert group not in calls_by_group()
    assert f"the {group} group" in unreached(model)[ATTENTION]


@pytest.mark.parametrize("how", ["hook", "forward"])
@pytest.mark.parametrize(
    "child",
    ["input_layernorm", "post_attention_layernorm", "self_attn.k_norm", "self_attn.q_proj", "self_attn.o_proj",
     "self_attn.v_proj.base_layer", "self_attn.k_proj.lora_B.default"],
)  # fmt: skip
def test_a_watched_child_is_called_quietly_and_status_says_why(child, how):
    model = adapted()
    module = model.get_submodule(f"{LAYER}.{child}")
    if how == "hook":
        module.register_forward_hook(lambda module, args, output: output.tanh())
    else:
        module.forward = lambda x: type(module).forward(module, x).tanh()
    stock = step(model)
    apply(backend="reference")
    assert_same(step(model), stock)
    assert "hook" in unreached(model)[ATTENTION if "self_attn" in child else LAYER]


@pytest.mark.parametrize("child", ["", "self_attn", "mlp"])
def test_a_hook_on_a_module_that_is_still_called_costs_no_step(child):
    model, seen = adapted(), []
    model.get_submodule(f"{LAYER}.{child}".rstrip(".")).register_full_backward_hook(lambda *_: seen.append(child))
    stock = step(model)
    apply()
    assert_same(step(model), stock)
    assert (steps(), len(seen)) == (ALL_STEPS, 2)


@torch.autocast(DEVICE.type, HALF, cache_enabled=False)
def test_a_hook_may_write_where_stock_saves_a_cast():
    """PEFT keeps an fp32 copy of a 16-bit input, and so does a norm."""
    model = adapted(dense_layer().to(HALF))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora_" in name or "embed" in name)
        parameter.data = parameter.data.float() if "lora_" in name else parameter.data

    def overwrite(module, args, kwargs, output):
        (args[0] if args else kwargs["hidden_states"]).data.zero_()

    apply()
    untouched = step(model)
    for name in (LAYER, ATTENTION):
        model.get_submodule(name).register_forward_hook(overwrite, with_kwargs=True)
    assert_same(step(model), untouched)
    assert steps("fallbacks") == {}


@pytest.mark.parametrize("hooked_in", ["forward", "backward"])
@pytest.mark.parametrize("child", ["input_layernorm", "self_attn.q_norm", "self_attn.k_proj"])
def test_a_recomputation_takes_its_forwards_path(child, hooked_in):
    model = dense_layer()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    stock, module = step(adapted(model)), model.get_submodule(f"{LAYER}.{child}")
    apply()
    model.zero_grad()
    handle = module.register_forward_hook(lambda *_: None) if hooked_in == "forward" else None
    loss = model(input_ids=tokens(), labels=tokens()).loss
    handle.remove() if handle else module.register_forward_hook(lambda *_: None)
    loss.backward()
    assert_same({"loss": loss.detach().cpu(), **gradients(model)}, stock)


def test_dropout_draws_pefts_masks():
    model = adapted(lora_dropout=0.3)
    torch.manual_seed(1)
    stock = step(model)
    apply()
    torch.manual_seed(1)
    assert_same(step(model), stock)
    assert "dropout" in unreached(model)[ATTENTION] and calls_by_group()["lora"] == 4


def test_recorded_outputs_keep_every_step():
    model = adapted(tiny_model(num_hidden_layers=1, mlp_only_layers=[], use_cache=False))
    model.config._attn_implementation = "eager"
    asked = {"output_router_logits": True, "output_hidden_states": True, "output_attentions": True}

    def results():
        output = model(input_ids=tokens(), labels=tokens(), **asked)
        recorded = [*output.router_logits, *output.hidden_states, *output.attentions]
        return {**step(model, **asked), **{str(i): tensor.detach() for i, tensor in enumerate(recorded)}}

    stock = results()
    apply(backend="reference")
    assert_same(results(), stock)
    assert steps() == {name: 2 * count for name, count in ALL_STEPS.items()}


def test_generate_with_a_cache():
    model = adapted(dense_layer(use_cache=True)).eval()
    settings = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "output_logits": True}

    def results():
        output = model.generate(tokens(), return_dict_in_generate=True, **settings)
        return {str(position): logits for position, logits in enumerate(output.logits)}

    stock = results()
    apply()
    assert_same(results(), stock)
    assert steps() == {name: 3 * count for name, count in ALL_STEPS.items()}


def test_a_compiled_layer_is_one_graph_of_its_modules():
    model = adapted()
    stock = step(model)
    apply(backend="reference")
    torch.compiler.reset()
    model.get_submodule(LAYER).compile(fullgraph=True, backend="aot_eager")
    assert_same(step(model), stock)
    assert steps() == {}


def test_revert_gives_back_the_code_that_was_written():
    model = dense_layer()
    kinds = [type(model.get_submodule(name)) for name in (LAYER, ATTENTION)]
    before, stock = [kind.forward for kind in kinds], step(model)
    for _ in range(2):
        apply()
        assert_same(step(copy.deepcopy(model)), stock)
        assert steps() == {**ALL_STEPS, "Qwen3MoeAttention": 1}
        moepatch.revert()
    assert [kind.forward for kind in kinds] == before
    assert all(torch.equal(tensor, stock[name]) for name, tensor in step(model).items())


def test_a_traceback_shows_the_line_in_transformers():
    model = dense_layer()
    apply(backend="reference")
    with pytest.raises(TypeError) as caught:
        model.get_submodule(ATTENTION)(torch.zeros(1, 2, 64, device=DEVICE), None, None)
    assert str(caught.traceback[-1].statement).strip() == "cos, sin = position_embeddings"
