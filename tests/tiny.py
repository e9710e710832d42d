"""A tiny Qwen3-MoE with one dense layer, and ways to ask what ran on it."""

import torch

import moepatch
from moepatch.measure import models
from moepatch.measure.presets import PRESETS
from tests.machine import DEVICE

MODULE = "transformers.models.qwen3_moe.modeling_qwen3_moe"
GROUPS = {"experts", "router", "rms_norm", "rope", "mlp", "loss", "layer"}


def tiny_model(dtype=torch.float32, **settings):
    config = models.preset_config(PRESETS["tiny"], 2, **{"mlp_only_layers": [0], **settings})
    model = models.build(config, dtype, DEVICE)
    models.use_experts_backend(model, "eager")
    return model


def gradients(model, tokens=9):
    """The loss and every gradient, for a fixed batch."""
    ids = torch.arange(tokens, device=DEVICE)[None] * 7 % 256
    loss = model(input_ids=ids, labels=ids).loss
    return [loss.detach(), *torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)]


def assert_close(results, expected):
    for got, want in zip(results, expected, strict=True):
        for part, truth in zip(got, want, strict=True) if want.ndim == 3 else [(got, want)]:  # expert by expert
            assert (part - truth).norm() <= 1e-4 * truth.norm()


def patches(module=MODULE):
    """This release's patches of one module, by group."""
    rows = moepatch.status().to_dict()["patches"]
    rows = [p for p in rows if p["target"].startswith(f"{module}.") and "needs transformers" not in (p["reason"] or "")]
    return {patch["group"]: patch for patch in rows}


def groups_run_on(backend):
    return {group for group, patch in patches().items() if patch["calls"].get(backend)}


def states():
    return {group: patch["state"] for group, patch in patches().items()}
