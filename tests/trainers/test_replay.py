"""Parts of a layer that are recorded once and replayed: the same bits as statement by statement, whatever changes."""

import contextlib
import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.checkpoint import set_checkpoint_early_stop

import moepatch
from benchmarks.job import profile
from moepatch.cuda.experts import large, plan
from moepatch.cuda.replay.recorder import Recorder
from moepatch.cuda.replay.recording import Recording
from moepatch.hf.layer import parts
from moepatch.measure.job import Job, build, config_of
from tests.machine import DEVICE, GPU, HALF, succeed
from tests.trainers.harness import (
    STACKED,
    assert_same,
    gradients,
    need,
    patches,
    step,
    tiny_model,
    tokens,
    training_arguments,
    unreached,
)
from tests.trainers.lora import peft, randomise

pytestmark = pytest.mark.elsewhere(not STACKED, reason="transformers 4 is not replayed")
PARTS = 2
"""Before the attention function, and after it."""
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
LAYER = "model.layers.0"


def model_of(layers=1, reentrant=False, adapters=True, dropout=0.0, **settings):
    model = tiny_model(**{"num_hidden_layers": layers, "mlp_only_layers": [], "use_cache": False, **settings})
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
    if not adapters:
        return model
    experts = {} if dropout else {"target_parameters": EXPERTS}  # PEFT has no dropout for those
    config = peft.LoraConfig(r=3, target_modules=r".*self_attn\.._proj", lora_dropout=dropout, **experts)
    return randomise(peft.inject_adapter_in_model(config, model))


def apply():
    moepatch.apply(backend="triton", strict=True, disable="loss")


@contextlib.contextmanager
def counted(method):
    with mock.patch.object(Recording, method, autospec=True, side_effect=getattr(Recording, method)) as spy:
        yield spy


def one_by_one():
    return mock.patch.object(parts, "can_replay", return_value=False)


def counts():
    return {patch["target"]: (dict(patch["calls"]), dict(patch["fallbacks"])) for patch in patches()}


def assert_same_bits(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not torch.equal(ours[name], theirs[name])] == []


def seeded(model, **arguments):
    torch.manual_seed(1)
    with set_checkpoint_early_stop(False):  # it would cut short a count that comes after the last saved tensor
        return step(model, **arguments)


CASES = {
    "adapters": {},
    "reentrant": {"reentrant": True},
    "all trained": {"adapters": False, "attention_bias": True},
    "dropout": {"dropout": 0.3},
    "dense": {"adapters": False, "mlp_only_layers": [0]},
}


@pytest.mark.parametrize("case", CASES)
def test_a_replay_has_the_bits_and_the_counts_of_the_statements_and_stocks_gradients(case):
    model = model_of(**CASES[case])
    stock = seeded(model)
    apply()
    with one_by_one():
        expected, expected_counts, reasons = seeded(model), counts(), unreached(model)
    moepatch.revert()
    apply()
    with counted("backward") as backward:
        ours = seeded(model)
    assert backward.call_count == PARTS
    assert (counts(), unreached(model)) == (expected_counts, reasons)
    assert_same_bits(ours, expected)
    assert_same(ours, stock)


def test_a_few_large_experts_on_hoppers_plain_kernels(pretend, monkeypatch, request):
    pretend(capability=90, gluon=False)
    monkeypatch.setattr(large, "_LEAST_WEIGHTS", 0)
    plan.plan.cache_clear()
    request.addfinalizer(plan.plan.cache_clear)
    model = model_of(adapters=False).to(HALF)
    apply()
    with one_by_one(), mock.patch.object(large, "for_sorted_tokens", wraps=large.for_sorted_tokens) as products:
        expected = seeded(model)
    assert products.call_count == 2
    with counted("backward") as backward:
        assert_same_bits(seeded(model), expected)
    assert backward.call_count == PARTS


@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
def test_under_autocast_with_fp32_adapters(dtype):
    # On a GPU, wide enough for the kernels that take TMA descriptors.
    model = model_of(**({"hidden_size": 256, "moe_intermediate_size": 256} if GPU else {})).to(dtype)
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.float() if "lora_" in name else parameter.data

    def results():
        model.zero_grad()
        with torch.autocast(DEVICE.type, HALF):
            loss = model(input_ids=tokens(), labels=tokens()).loss
        (64 * loss).backward()
        return {"loss": loss.detach(), **gradients(model)}

    apply()
    with one_by_one():
        expected = results()
    with counted("backward") as backward:
        assert_same_bits(results(), expected)
    assert backward.call_count == PARTS, unreached(model)


def test_like_layers_share_one_recording_for_each_length(monkeypatch):
    monkeypatch.setattr(parts, "WORTH_RECORDING", 3)
    model = model_of(layers=3, reentrant=None).eval()
    batches = [tokens(shape=(1, length)) for length in (3, 4, 3)]
    stock = [model(ids).logits for ids in batches]
    apply()
    recordings, replays = [], []
    for ids, logits in zip(batches, stock, strict=True):
        with counted("__init__") as record, counted("forward") as forward, torch.inference_mode():
            assert_same({"logits": model(ids).logits}, {"logits": logits})
        recordings.append(record.call_count)
        replays.append(forward.call_count)
    assert (recordings, replays) == ([PARTS, PARTS, 0], [PARTS, 3 * PARTS, 3 * PARTS])


def test_without_checkpointing_a_training_step_is_not_replayed_and_nothing_is_reported():
    model = model_of(reentrant=None)
    apply()
    with counted("forward") as forward:
        step(model)
    assert (forward.call_count, unreached(model)) == (0, {})


def test_the_trainer_keeps_the_replays(tmp_path):
    need("accelerate")
    model, ids = model_of(adapters=False, reentrant=None), tokens(shape=(5,)).cpu()
    arguments = transformers.TrainingArguments(**training_arguments(tmp_path, max_steps=1, gradient_checkpointing=True))
    apply()
    with counted("backward") as backward:
        transformers.Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids}]).train()
    assert (backward.call_count, unreached(model)) == (PARTS, {})


def _tanh_of(function):
    return lambda *args, **kwargs: function(*args, **kwargs).tanh()


def _on_tanh(forward):
    return lambda *args, hidden_states, **kwargs: forward(*args, hidden_states=hidden_states.tanh(), **kwargs)


def _set(path, name, value):
    return lambda layer, _: setattr(layer.get_submodule(path), name, value)


def _replace_forward(path):
    def change(layer, monkeypatch):
        kind = type(layer.get_submodule(path))
        monkeypatch.setattr(kind, "forward", _tanh_of(kind.forward))

    return change


def _new_weight(layer, _):
    layer.mlp.gate.weight = torch.nn.Parameter(layer.mlp.gate.weight.flip(0))


def _transposed_weight(layer, _):
    weight = layer.self_attn.k_proj.base_layer.weight
    weight.data = weight.data.t().contiguous().t()


def _hook_in_a_new_dict(layer, _):
    layer.mlp._forward_hooks = type(layer.mlp._forward_hooks)()
    layer.mlp.register_forward_hook(lambda module, args, output: output.tanh())


def _trained_scale(layer, _):
    """Equal to the number that it replaces."""
    wrapper = layer.self_attn.o_proj
    layer.scale = wrapper.scaling["default"] = torch.nn.Parameter(
        torch.tensor(wrapper.scaling["default"], device=DEVICE)
    )


CHANGES = {
    "a weight": _new_weight,
    "a weight's strides": _transposed_weight,
    "a weight is trained": lambda layer, _: layer.post_attention_layernorm.requires_grad_(),
    "a bias": _set("self_attn.v_proj.base_layer", "bias", torch.nn.Parameter(torch.ones(32, device=DEVICE))),
    "top_k": _set("mlp.gate", "top_k", 1),
    "epsilon": _set("self_attn.k_norm", "variance_epsilon", 0.5),
    "a scale": lambda layer, _: layer.mlp.experts.scaling.update(default=7.0),
    "a trained scale": _trained_scale,
    "an adapter is off": lambda layer, _: layer.self_attn.q_proj.enable_adapters(False),
    "an adapter is merged": lambda layer, _: layer.self_attn.o_proj.merge(),
    "a module": _set("mlp.experts.base_layer.base_layer", "act_fn", torch.nn.GELU()),
    "a hook": _hook_in_a_new_dict,
    "a forward": lambda layer, _: setattr(layer.mlp, "forward", _tanh_of(layer.mlp.forward)),
    "the attention's class": lambda layer, monkeypatch: monkeypatch.setattr(
        type(layer.self_attn), "forward", _on_tanh(type(layer.self_attn).forward)
    ),
    "the attention's forward": lambda layer, _: setattr(layer.self_attn, "forward", _on_tanh(layer.self_attn.forward)),
    "the block's class": _replace_forward("mlp"),
    "Linear's class": _replace_forward("self_attn.o_proj.base_layer"),
    "F.linear": lambda _, monkeypatch: monkeypatch.setattr(F, "linear", _tanh_of(F.linear)),
    "Tensor.view": lambda _, monkeypatch: monkeypatch.setattr(torch.Tensor, "view", _tanh_if_4d, raising=False),
}


def _tanh_if_4d(tensor, *shape):
    result = torch._C.TensorBase.view(tensor, *shape)
    return result.tanh() if result.ndim == 4 and result.shape[:2] == tokens().shape else result


@pytest.mark.filterwarnings("ignore::moepatch.MoepatchWarning")
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_recording_takes_effect(change, monkeypatch):
    model = model_of()
    moepatch.apply(backend="triton", disable="loss")
    with counted("forward") as forward:
        model(input_ids=tokens())
    assert forward.call_count == PARTS
    CHANGES[change](model.get_submodule(LAYER), monkeypatch)
    ours = step(model)
    moepatch.revert()
    assert_same(ours, step(model))


def test_a_change_of_the_config_or_the_options_takes_effect():
    model = model_of(adapters=False).eval().requires_grad_(False)

    def calls_of(group):
        with torch.no_grad():
            model(input_ids=tokens())
        return sum(sum(patch["calls"].values()) for patch in patches() if patch["group"] == group)

    apply()
    assert (calls_of("router"), calls_of("experts")) == (1, 2)
    moepatch.apply(disable="router")
    assert calls_of("router") <= 2 and LAYER not in unreached(model)  # the part is cut, and the router runs as written
    moepatch.apply(enable="router")
    before = calls_of("experts")
    model.config._experts_implementation = "sonicmoe"
    with contextlib.suppress(Exception):  # which is not installed
        calls_of("experts")
    assert sum(sum(patch["calls"].values()) for patch in patches() if patch["group"] == "experts") == before


def test_a_hook_inside_a_part_is_called_and_status_says_why():
    model, seen = model_of(adapters=False, mlp_only_layers=[0]), []
    model.get_submodule(f"{LAYER}.mlp.up_proj").register_forward_hook(lambda *_: seen.append(1))
    apply()
    with counted("backward") as backward:
        step(model)
    assert (backward.call_count, len(seen)) == (2, 2)  # all but the MLP
    assert unreached(model)[LAYER].endswith("its up_proj has a hook or a forward of its own")


@pytest.mark.parametrize("hooked_in", ["forward", "backward"])
def test_a_hook_on_the_attention_sees_tensors_and_only_keeps_its_parts_apart(hooked_in):
    model, seen = model_of(), []
    stock, attention = step(model), model.get_submodule(f"{LAYER}.self_attn")

    def hook(module, args, kwargs, output):
        seen.extend([kwargs["hidden_states"], output[0]])

    apply()
    model.zero_grad()
    handle = attention.register_forward_hook(hook, with_kwargs=True) if hooked_in == "forward" else None
    loss = model(input_ids=tokens(), labels=tokens()).loss
    handle.remove() if handle else attention.register_forward_hook(hook, with_kwargs=True)
    with counted("backward") as backward:
        loss.backward()
    assert_same({"loss": loss.detach().cpu(), **gradients(model)}, stock)
    assert (backward.call_count, [type(value) for value in seen]) == ((4, [torch.Tensor] * 2) if handle else (2, []))


def test_a_recording_runs_no_hook_of_a_weight_and_draws_no_numbers():
    model, seen = model_of(dropout=0.5), []
    model.get_submodule(f"{LAYER}.self_attn.q_proj.lora_A.default").weight.register_hook(seen.append)
    stock = seeded(model) | {"next": torch.rand(4, device=DEVICE)}
    apply()
    assert_same(seeded(model) | {"next": torch.rand(4, device=DEVICE)}, stock)
    assert len(seen) == 2


def test_the_routers_hook_costs_nothing_without_gradients_or_when_its_logits_are_not_asked_for():
    model = model_of(adapters=False)

    def results():
        with torch.no_grad():
            logits = model(input_ids=tokens(), output_router_logits=True).router_logits[0]
        return {"router": logits, **step(model, output_hidden_states=True)}

    stock = results()
    apply()
    with counted("forward") as forward:
        assert_same(results(), stock)
    assert (forward.call_count, unreached(model)) == (2 * PARTS, {})


def test_a_backward_inside_a_hook_of_another():
    model = model_of(adapters=False)
    model.config._attn_implementation = "eager"

    def results():
        model.zero_grad()
        output, inner = model(input_ids=tokens(), labels=tokens(), output_attentions=True), []

        def hook(grad):
            handle.remove()
            weight = model.get_submodule(f"{LAYER}.self_attn.q_proj").weight
            inner.extend(torch.autograd.grad(output.attentions[0], weight, grad, retain_graph=True))

        handle = output.attentions[0].register_hook(hook)
        output.loss.backward()
        return {"inner": inner[0], **gradients(model)}

    stock = results()
    apply()
    assert_same(results(), stock)


def test_a_frozen_part_whose_input_comes_back_in_another_layout():
    model = model_of(adapters=False).requires_grad_(False)
    model.get_submodule(f"{LAYER}.mlp").requires_grad_()
    embeddings = torch.randn(2, 8, model.config.hidden_size, device=DEVICE)[:, :-1]

    def results():
        model.zero_grad()
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda tensor: tensor):
            loss = model(inputs_embeds=embeddings, labels=tokens()).loss
        loss.backward()
        return gradients(model)

    stock = results()
    apply()
    assert_same(results(), stock)


def test_a_recording_sets_no_flag_that_other_threads_see():
    with Recorder(DEVICE):
        assert not is_in_torch_dispatch_mode()


@pytest.mark.slow
def test_training_after_an_import_under_inference_mode():
    succeed("-c", """
import torch
with torch.inference_mode():
    import moepatch.hf.layer.replayed
from tests.trainers.test_replay import apply, model_of, step
apply()
step(model_of(adapters=False))
""")  # fmt: skip


def test_recorded_attentions_and_hidden_states():
    model = model_of(reentrant=None).eval()
    model.config._attn_implementation = "eager"

    @torch.no_grad()
    def results():
        output = model(input_ids=tokens(), output_attentions=True, output_hidden_states=True)
        return {str(index): tensor for index, tensor in enumerate([*output.attentions, *output.hidden_states])}

    stock = results()
    apply()
    with counted("forward") as forward:
        assert_same(results(), stock)
    assert forward.call_count == PARTS


@pytest.mark.filterwarnings("ignore::moepatch.MoepatchWarning")
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_second_derivatives(dropout):
    model = model_of(dropout=dropout)
    model.config._attn_implementation = "eager"
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def results():
        torch.manual_seed(1)
        model.zero_grad()
        grads = torch.autograd.grad(model(input_ids=tokens(), labels=tokens()).loss, trained, create_graph=True)
        sum(grad.square().sum() for grad in grads).backward()
        return gradients(model)

    with mock.patch.object(model.config, "_experts_implementation_internal", "eager", create=True):
        stock = results()  # on torch 2.8, transformers' default has no second derivative
    moepatch.apply(backend="triton", disable="loss")
    with counted("forward") as forward:
        assert_same(results(), stock)
    assert forward.call_count == PARTS


@pytest.mark.parametrize("stops_early", [False, True])
def test_two_backward_passes_through_one_graph(stops_early):
    model = model_of()
    stock = step(model)
    apply()
    model.zero_grad()
    with set_checkpoint_early_stop(stops_early):
        loss = model(input_ids=tokens(), labels=tokens()).loss
    with counted("finish") as finish:
        (loss / 2).backward(retain_graph=True)
    assert finish.call_count == PARTS - stops_early
    (loss / 2).backward()
    assert_same({"loss": loss.detach().cpu(), **gradients(model)}, stock)
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_a_weight_that_comes_back_in_another_layout_for_the_recomputation():
    model = model_of()
    stock = step(model)
    apply()
    model.zero_grad()
    loss = model(input_ids=tokens(), labels=tokens()).loss
    _transposed_weight(model.get_submodule(LAYER), None)
    with counted("backward") as backward:
        loss.backward()
    assert backward.call_count == PARTS - 1
    assert_same({"loss": loss.detach().cpu(), **gradients(model)}, stock)


def test_nothing_keeps_a_module_a_weight_or_an_activation_alive():
    model, seen = model_of(), []
    layer = model.get_submodule(LAYER)
    layer.self_attn.register_forward_hook(lambda module, args, output: seen.append(weakref.ref(output[0])))
    apply()
    gc.collect()
    gc.disable()
    try:
        loss = model(input_ids=tokens(), labels=tokens()).loss
        torch.autograd.grad(loss, layer.mlp.experts.lora_A["default"].weight)  # which leaves most of the graph unused
        del loss
        assert len(seen) == 2 and [reference() for reference in seen] == [None, None]
        old = [weakref.ref(layer.mlp), weakref.ref(layer.mlp.gate.weight)]
        layer.mlp = copy.deepcopy(layer.mlp)
    finally:
        gc.enable()
    gc.collect()
    assert [reference() for reference in old] == [None, None]


@pytest.mark.gpu
def test_the_job_takes_at_most_100_launches_a_layer():
    """Qwen3-30B-A3B's layers. The difference between two depths leaves out the head and the embedding."""

    def launches(layers):
        job = Job(build(config_of("qwen3-30b-a3b", layers), torch.bfloat16, DEVICE))
        return profile(job, 1024, 1024, layers)["launches"]

    moepatch.apply(strict=True)
    assert launches(2) - launches(1) <= 100
