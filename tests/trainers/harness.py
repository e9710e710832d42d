"""A tiny model for the hosts to run, and the two checks of every test: the same numbers, and the kernels ran."""

import contextlib
import importlib
import os
import re
from collections import Counter
from unittest import mock

import pytest
import torch
import transformers
from packaging.version import Version

import moepatch
from moepatch.hf.head.lazy import Values
from moepatch.measure.models import build, preset_config
from moepatch.measure.presets import PRESETS
from tests.machine import DEVICE

RELEASE = Version(transformers.__version__).release[:2]
STACKED = RELEASE >= (5, 0)
GROUPS = frozenset({"experts", "router", "rms_norm", "rope", "mlp", "loss"})
LAYERS = GROUPS - {"loss"}
VOCABULARY = 32
HALF = VOCABULARY // 2
TOLERANCE = 1e-4

BLOCK = "model.layers.1.mlp"
EXPERTS = f"{BLOCK}.experts" if STACKED else BLOCK
"""The module whose forward the `experts` group replaces."""


def need(package):
    """Import an optional package. Without it the test is skipped, except in CI, where that would hide a gap."""
    return importlib.import_module(package) if os.environ.get("CI") else pytest.importorskip(package)


def tiny_model(family="qwen3_moe", **settings):
    """Two layers; in Qwen3-MoE the first is dense. The weights are the same on every call."""
    preset = PRESETS["tiny"]._replace(family=family, experts=4, vocabulary=VOCABULARY)
    settings = {"mlp_only_layers": [0], "initializer_range": 0.1, "pad_token_id": 0, "eos_token_id": 1, **settings}
    torch.manual_seed(0)
    model = build(preset_config(preset, 2, **settings), torch.float32, torch.device("cpu"))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name:
                parameter.uniform_(0.5, 1.5)
            elif name.endswith("bias"):
                parameter.normal_(0.0, 0.1)
    return model.to(DEVICE)


def polarised_model():
    """Token ids below `HALF` go to experts 0 and 1, the others to 2 and 3, and none to 4 and 5."""
    model = tiny_model(num_experts=6)
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = torch.where(torch.arange(VOCABULARY) < HALF, 10.0, -10.0)
        model.get_submodule(BLOCK).gate.weight[:, 0] = torch.tensor([1.0, 1.0, -1.0, -1.0, 0.0, 0.0])
        # Attention must not see that channel: with values so alike, stock's own gradients are 4e-5 from float64's.
        for layer in model.model.layers:
            layer.input_layernorm.weight[0] = 0.0
    return model


def tokens(seed=0, shape=(2, 7), low=2, high=VOCABULARY):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def whole(tensor):
    tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return tensor.detach().cpu().clone()


def gradients(model):
    return {
        name: p.grad if p.grad is None else whole(p.grad) for name, p in model.named_parameters() if p.requires_grad
    }


def step(model, ids=None, **arguments):
    """The loss and every gradient of one forward and backward pass."""
    ids = tokens() if ids is None else ids
    model.zero_grad()
    loss = model(input_ids=ids, labels=ids, **arguments).loss
    loss.backward()
    return {"loss": whole(loss), **gradients(model)}


def assert_same(actual, stock):
    """Dicts of tensors, or lists of such dicts. Stacked experts are compared one by one."""
    if isinstance(stock, list):
        assert stock
        for ours, theirs in zip(actual, stock, strict=True):
            assert_same(ours, theirs)
        return
    assert actual.keys() == stock.keys()
    assert any(tensor is not None and tensor.any() for tensor in stock.values())
    for name, theirs in stock.items():
        ours = actual[name]
        if theirs is None:  # an idle expert of transformers 4, or an offloaded weight
            assert ours is None or not ours.any(), name
            continue
        assert ours is not None and ours.shape == theirs.shape, name
        pairs = zip(ours, theirs, strict=True) if re.search(r"experts\.\w+$", name) else [(ours, theirs)]
        for a, b in pairs:
            error, size = (a.double() - b.double()).norm(), b.double().norm()
            assert error <= TOLERANCE * size, f"{name}: relative error {error / size:.2e}"


def patches():
    return moepatch.status().to_dict()["patches"]


def calls():
    """Kernel calls by group. Those of the `layer` group count under the groups whose work they do."""
    counts = Counter()
    for patch in patches():
        assert set(patch["calls"]) <= {"triton"}
        counts[patch["group"]] += patch["calls"].get("triton", 0) * (patch["group"] != "layer")
    return +counts


def assert_fused(groups=GROUPS, **fallbacks):
    """Exactly `groups` ran on Triton. Only the groups given as keywords fell back, for a reason with those words."""
    assert set(calls()) == set(groups), moepatch.status()
    reasons = [(patch["group"], reason) for patch in patches() for reason in patch["fallbacks"]]
    if "layer" not in fallbacks:  # it steps down to the other groups; test_layer.py and test_replay.py say when
        reasons = [(group, reason) for group, reason in reasons if group != "layer"]
    assert {group for group, _ in reasons} == set(fallbacks), reasons
    assert all(fallbacks[group] in reason for group, reason in reasons), reasons


@contextlib.contextmanager
def logits_computed():
    """A list with an entry for each time that lazy logits, or their gradient, are computed."""
    sizes, compute = [], Values._compute
    with mock.patch.object(Values, "_compute", lambda self, recipe: sizes.append(self.size) or compute(self, recipe)):
        yield sizes


def warns_if(condition, words):
    return pytest.warns(moepatch.MoepatchWarning, match=words) if condition else contextlib.nullcontext()


def unreached(model):
    return {entry["module"]: entry["reason"] for entry in moepatch.status(model).to_dict()["unreached"]}


def unfused(model):
    """`unreached`, less the layers and attentions whose steps have left the work to the modules inside."""
    kinds = {name: type(module).__name__ for name, module in model.named_modules()}
    return {
        name: why for name, why in unreached(model).items() if not kinds[name].endswith(("DecoderLayer", "Attention"))
    }


class Recorder(transformers.TrainerCallback):
    """The gradients that each optimizer step of a Trainer sees."""

    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **rest):
        self.steps.append(gradients(model))


def training_arguments(folder, **settings):
    return {
        "output_dir": str(folder),
        "use_cpu": DEVICE.type == "cpu",
        "bf16": False,
        "optim": "sgd",
        "learning_rate": 0.05,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "max_steps": 2,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        **settings,
    }


def logged(trainer, *keys):
    history = trainer.state.log_history
    return {key: torch.tensor([entry[key] for entry in history if key in entry]) for key in keys}
