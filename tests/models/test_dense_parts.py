"""Every known norm, RoPE and gated MLP of the installed MoE architectures, and every head, against unpatched code."""

import functools
import importlib
import inspect
import re
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from transformers.activations import ACT2FN

import moepatch
from moepatch.hf.forwards import mlp, norms, rope
from moepatch.hf.head.forward import READER
from moepatch.hf.head.lazy import is_unread
from moepatch.patching.fingerprint import definitions, fingerprint
from tests.kernels.harness import randn, relative_error
from tests.machine import DEVICE, HALF
from tests.models import architectures
from tests.models.checks import assert_same, calls, take_gradients
from tests.models.zoo import only

DIGESTS = {
    group: " ".join(module.KNOWN.values()).split()
    for group, module in {"rms_norm": norms, "rope": rope, "mlp": mlp}.items()
}
MODES = {
    # The dtype of the inputs, that of the weights and tables, and whether autocast is on.
    "fp32": (torch.float32, torch.float32, False),
    "half": (HALF, HALF, False),
    "autocast": (HALF, torch.float32, True),
}
WIDTH = 48


def present(*names):
    """Parameters for these architectures. Those that the installed release lacks are deselected."""
    return [pytest.param(name, marks=pytest.mark.elsewhere(name not in architectures.names())) for name in names]


@functools.cache
def representatives():
    """For each fingerprint, the first architecture that has it and its dotted name there."""
    found = {}
    for name in architectures.names() or architectures.all_moe_modules():  # the first is empty before 5.17
        (path,) = Path(transformers.__file__).parent.glob(f"models/*/modeling_{name}.py")
        blocks = re.split(r"\n(?=class |def |@)", path.read_text(encoding="utf-8"))
        # Parsing the attention and the models too would take ten times as long.
        defined = definitions("\n".join(b for b in blocks if re.match(r"def \w*rot|class \w*(Norm|MLP|Mlp)", b)))
        for attribute in defined:
            found.setdefault(fingerprint(defined, attribute).digest, (path.parent.name, name, attribute))
    return found


def linear(inputs, outputs):
    return lambda: nn.Linear(inputs, outputs)


ATTRIBUTES = {
    "weight": lambda: nn.Parameter(1 + 0.3 * torch.randn(WIDTH)),
    "global_scale": lambda: nn.Parameter(torch.tensor([1.3])),
    **dict.fromkeys(["eps", "variance_epsilon"], lambda: 0.05),
    "with_scale": lambda: True,
    "group_size": lambda: 12,
    **dict.fromkeys(["gate_proj", "up_proj", "w1", "w3"], linear(WIDTH, 40)),
    **dict.fromkeys(["gate_up_proj", "input_linear"], linear(WIDTH, 80)),
    **dict.fromkeys(["down_proj", "output_linear", "w2"], linear(40, WIDTH)),
    **dict.fromkeys(["act_fn", "activation_fn", "activation"], lambda: ACT2FN["silu"]),
    **dict.fromkeys(["limit", "swiglu_limit"], lambda: 0.5),  # low enough to clamp a third of the values
    "swiglu_alpha": lambda: 1.702,
}


def assembled(kind, **settings):
    """The constructors all differ. This gives a module just the attributes that its own forward reads."""
    module = kind.__new__(kind)
    nn.Module.__init__(module)
    source = "".join(inspect.getsource(getattr(kind, name)) for name in ("forward", "_norm") if hasattr(kind, name))
    for name in sorted(set(re.findall(r"self\.(\w+)", source)) - {"_norm"}):
        setattr(module, name, settings[name] if name in settings else ATTRIBUTES[name]())
    return module


def module_case(kind, mode, leave_out_gate=False, **settings):
    dtype, weight_dtype, _ = MODES[mode]
    gated = "gate" in inspect.signature(kind.forward).parameters
    module = assembled(kind, **({"activation": "sigmoid"} if gated else {}), **settings).to(DEVICE, weight_dtype)
    inputs = [randn(4, 9, WIDTH, dtype=dtype).requires_grad_() for _ in range(1 + (gated and not leave_out_gate))]
    return lambda: module(*inputs), [*inputs, *module.parameters()]


Q, K, BY_TOKEN, IN_TOWER = (2, 4, 9, 16), (2, 2, 9, 16), (2, 9, 4, 16), (9, 4, 16)
ROPE_CALLS = {
    # The shapes of the heads, the shape of the tables, and any further arguments.
    "201465894f 0143442c17 6c4e6804b0 c9289a9ea0 ba885164cf c826fd47dd a0c9dd3a78 935c4fae68": ([Q, K], (2, 9, 16)),
    "69620a9380 0e398875a2 9751e685e2 2237bda2d8 ca3b927e47": ([Q, K], (2, 9, 8)),
    "0d8d52a9df 354ce36cec 2f9e06eb3f": ([Q, K], (1, 9, 12)),
    "4aa4d131b0 455b946cb2": ([BY_TOKEN], (2, 9, 16), 2),
    "615e501c5e 74c5b342a8": ([Q], (2, 9, 6)),
    "6beceba06f": ([BY_TOKEN, BY_TOKEN], (2, 9, 8)),
    "b48592d684 b83780c0f5": ([IN_TOWER, IN_TOWER], (9, 16)),
    "7df69a8eb7": ([IN_TOWER, IN_TOWER], (9, 12)),
    "abc567c998": ([(1, *IN_TOWER)] * 2, (9, 12)),
    # transformers 4.
    "5f5cfee307 5d45b1f928 f494f03ae4": ([Q, K], (2, 9, 16)),
    "c5107f356a": ([Q, K], (1, 9, 12)),
    "1eb13c34eb": ([Q, K], (20, 16), torch.arange(18).flip(0).view(2, 9)),
    "5b2972796b": ([Q, K], (3, 2, 9, 12), [3, 2, 1]),
}


def rope_case(modeling, name, digest, mode):
    dtype, table_dtype, _ = MODES[mode]
    ((shapes, table, *more),) = [call for digests, call in ROPE_CALLS.items() if digest in digests]
    heads = [randn(*shape, dtype=dtype).requires_grad_() for shape in shapes]
    # Unlike real tables these repeat nothing, so reading the wrong entry fails.
    tables = [randn(*table, dtype=table_dtype) for _ in range(2)]
    if name == "apply_rotary_emb":
        tables = [torch.complex(*(table.float() for table in tables))]
    return lambda: getattr(modeling, name)(*heads, *tables, *more), heads


def cases_of(group, mode):
    """By a readable name, a call and the leaves to differentiate by."""
    found = {}
    for digest in sorted(representatives().keys() & DIGESTS[group]):
        folder, name, attribute = representatives()[digest]
        modeling = importlib.import_module(f"transformers.models.{folder}.modeling_{name}")
        if group == "rope":
            found[f"{name}.{attribute}"] = rope_case(modeling, attribute, digest, mode)
            continue
        kind = getattr(modeling, attribute.partition(".")[0])
        source = inspect.getsource(kind.forward)
        found[attribute] = module_case(kind, mode)
        if "self.with_scale" in source:
            found[f"{attribute} without a weight"] = module_case(kind, mode, with_scale=False, weight=None)
        if "if gate is not None" in source:
            found[f"{attribute} without a gate"] = module_case(kind, mode, leave_out_gate=True)
        if "if self.limit is not None" in source:
            found[f"{attribute} without a limit"] = module_case(kind, mode, limit=None)
    return found


def results(call, leaves, autocast=False):
    torch.manual_seed(1)
    with torch.autocast(DEVICE.type, HALF, enabled=autocast):
        outputs = call()
    outputs = [outputs] if torch.is_tensor(outputs) else list(outputs)
    upstream = [randn(*output.shape, dtype=output.dtype) for output in outputs]
    return [*(output.detach() for output in outputs), *torch.autograd.grad(outputs, leaves, upstream)]


@pytest.mark.parametrize("group", DIGESTS)
def test_every_known_function_gives_stocks_results(group):
    cases = {(name, mode): case for mode in MODES for name, case in cases_of(group, mode).items()}
    assert cases
    stock = {(name, mode): results(*case, MODES[mode][2]) for (name, mode), case in cases.items()}
    moepatch.apply(backend="triton", strict=True)
    for (name, mode), case in cases.items():
        # Both sides round in half precision, stock several times. The kernels' tests hold them to fp64.
        limit = 1e-5 if mode == "fp32" else 3 * torch.finfo(HALF).eps
        for at, (ours, theirs) in enumerate(zip(results(*case, MODES[mode][2]), stock[name, mode], strict=True)):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), (name, mode, at)
            assert relative_error(ours, theirs) <= limit, (name, mode, at)
    assert calls(group) == len(cases)


@pytest.mark.parametrize("name", present("mistral_large4"))
def test_learnt_frequencies_run_the_original_code_quietly_and_frozen_ones_are_fused(name):
    modeling = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    q, cos, sin = (randn(*shape).requires_grad_() for shape in (Q, (2, 9, 16), (2, 9, 16)))

    def run(*tables):
        def call():
            rotated, no_keys = modeling.apply_rotary_pos_emb_interleave(q, None, *tables)
            assert no_keys is None
            return rotated

        return dict(enumerate(results(call, [q, *(table for table in tables if table.requires_grad)])))

    learnt, frozen = run(cos, sin), run(cos.detach(), sin.detach())
    moepatch.apply(backend="triton", strict=True)
    assert_same(run(cos, sin), learnt)
    assert calls("rope") == 0
    assert_same(run(cos.detach(), sin.detach()), frozen)
    assert calls("rope") == 1


def plain_mlp(activation):
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeMLP

    module, x = assembled(Qwen3MoeMLP, act_fn=ACT2FN[activation]).to(DEVICE), randn(9, WIDTH, scale=3).requires_grad_()
    return module, lambda: dict(enumerate(results(lambda: module(x), [x, *module.parameters()])))


def test_the_activations_that_have_a_kernel():
    runs = [plain_mlp(name)[1] for name in ("swish", "gelu", "gelu_pytorch_tanh", "gelu_new", "relu2")]
    stock = [run() for run in runs]
    moepatch.apply(backend="triton", strict=True)
    for run, expected in zip(runs, stock, strict=True):
        assert_same(run(), expected)
    assert calls("mlp") == len(runs)


def test_another_activation_runs_the_original_code_quietly():
    module, run = plain_mlp("mish")
    stock = run()
    moepatch.apply(backend="triton", strict=True)
    before = moepatch.status(module).to_dict()
    assert_same(run(), stock)
    assert calls("mlp") == 0
    for report in (before, moepatch.status(module).to_dict()):
        assert [part["reason"] for part in report["unreached"]] == ["no kernel has the activation MishActivation"]
        assert report["problems"] == []


NO_FUSED_HEAD = {
    "diffusion_gemma": "it takes no labels, and leaves the loss to its trainer",
    "ergo": "its lm_head is a class of its own, with an fp32 result",
    "openai_privacy_filter": "it classifies tokens, and has no lm_head",
}
SOFT_CAP = {"final_logit_softcapping": 1.5}
"""Low enough to bend a tiny model's logits."""


def head_step(name, model):
    output = model(**architectures.batch(name, model))
    output.loss.backward()
    return is_unread(output.logits), {"loss": output.loss.detach(), "logits": output.logits, **take_gradients(model)}


def assert_heads_are_fused(models):
    stock = {name: head_step(name, model)[1] for name, model in models.items()}
    moepatch.apply(disable="all", enable="loss", backend="triton")
    for name, model in models.items():
        warns = pytest.warns(moepatch.MoepatchWarning, match="not a plain Linear") if name == "ergo" else nullcontext()
        with warns:
            is_lazy, ours = head_step(name, model)
        assert is_lazy == (name not in NO_FUSED_HEAD), name
        assert_same({f"{name} {key}": x for key, x in ours.items()}, {f"{name} {k}": x for k, x in stock[name].items()})
    assert calls("loss") == len(models.keys() - NO_FUSED_HEAD.keys())


@only(">=5.17", "the first release whose architectures the tests can build")
def test_every_head_is_fused_or_named():
    assert_heads_are_fused({name: architectures.build(name) for name in architectures.names()})


@pytest.mark.parametrize("name", present("gemma4", "beam", "inkling2"))
def test_a_soft_cap_is_fused(name):
    assert_heads_are_fused({name: architectures.build(name, **SOFT_CAP)})


@pytest.mark.parametrize("name", present("inkling"))
def test_a_padded_vocabulary_is_fused(name):
    model = architectures.build(name)
    model.config.unpadded_vocab_size = 1 + int(architectures.batch(name, model)["labels"].max())
    padded = model.lm_head.out_features + 5
    model.lm_head = nn.Linear(model.lm_head.in_features, padded, bias=False, device=DEVICE)
    assert_heads_are_fused({name: model})


@pytest.mark.parametrize("name", present("gemma4", "inkling2"))
def test_a_soft_cap_that_someone_intercepts_gets_the_logits(name, monkeypatch):
    model, tanh = architectures.build(name, **SOFT_CAP), torch.tanh
    if name == "gemma4":
        monkeypatch.setattr(torch, "tanh", lambda x: tanh(x) + x / 10)
    else:
        model.logit_softcap.register_forward_hook(lambda module, args, logits: logits.square())
    _, stock = head_step(name, model)
    moepatch.apply(disable="all", enable="loss", backend="triton")
    with pytest.warns(moepatch.MoepatchWarning, match="replaced"):
        is_lazy, ours = head_step(name, model)
    assert not is_lazy
    assert_same(ours, stock)


@pytest.mark.parametrize("name", present("gemma4"))
def test_a_trainers_temperature_comes_after_the_soft_cap(name):
    model = architectures.build(name, **SOFT_CAP)
    ids = architectures.batch(name, model)["input_ids"]
    expected = (model(input_ids=ids).logits / 0.7).log_softmax(-1).gather(-1, ids[..., None])[..., 0]
    moepatch.apply(disable="all", enable="loss", backend="triton", strict=True)

    def log_probs(temperature):
        return model(input_ids=ids, **{READER: lambda output: output.logits.log_probs(ids, temperature, False)})[0]

    assert_same({"log-probs": log_probs(0.7)}, {"log-probs": expected})
    with pytest.raises(moepatch.FallbackError, match="the temperature is a tensor"):
        log_probs(torch.full(ids.shape, 0.7, device=DEVICE))
