"""Tiny models with LoRA on their experts, and what the `lora` group says it did with them."""

from collections import Counter

import torch
from torch import nn

import moepatch
from tests.machine import GPU
from tests.trainers.harness import GROUPS, need, patches, tiny_model, tokens, whole

peft = need("peft")

OTHER_GROUPS = GROUPS - {"experts"}
"""These tests turn them off: in the interpreter they would take most of the time."""
BACKEND = "triton" if GPU else "reference"
"""For tests of how PEFT is read, which is the same for every backend."""
DENSE = "peft.tuners.lora.layer.Linear.forward"
BOTH = ("gate_up_proj", "down_proj")


def one_layer(family="qwen3_moe", **settings):
    return tiny_model(family, **{"num_hidden_layers": 1, "mlp_only_layers": [], **settings})


def experts_of(model):
    """The first experts, with PEFT's wrappers if they have any."""
    return next(module for name, module in model.named_modules() if name.endswith(".experts"))


def config(model, parts=BOTH, **settings):
    """LoRA on `parts` of the experts, by their stacked names, and on q_proj, so that the experts' input is trained."""
    if isinstance(experts := experts_of(model), nn.ModuleList):
        gate, up, down = ("w1", "w3", "w2") if hasattr(experts[0], "w1") else ("gate_proj", "up_proj", "down_proj")
        names = {"gate_up_proj": [gate, up], "down_proj": [down]}
        targets = {"target_modules": ["q_proj", *(name for part in parts for name in names[part])]}
    else:
        targets = {"target_modules": ["q_proj"], "target_parameters": [f"experts.{part}" for part in parts]}
    return peft.LoraConfig(**{"r": 3, "lora_alpha": 5, **targets, **settings})


def randomise(model):
    """PEFT starts B at zero, which would hide every error in A's gradient and in the output."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, parameter in sorted(model.named_parameters()):
            if "lora_A" in name or "lora_B" in name:
                parameter.copy_(0.1 * torch.randn(parameter.shape, generator=generator))
    return model.train()


def adapted(model=None, parts=BOTH, **settings):
    model = one_layer() if model is None else model
    return randomise(peft.get_peft_model(model, config(model, parts, **settings)))


def by_expert(model, results):
    """Split the gradients of stacked adapters, so that an error in one expert's cannot hide among the others."""
    split = {}
    for name, tensor in results.items():
        wrapper = model.get_submodule(name.rpartition(".lora_")[0]) if ".lora_" in name else None
        count = getattr(wrapper, "num_experts", 1)
        if count == 1 or tensor is None:
            split[name] = tensor
        else:
            parts = tensor.chunk(count) if ".lora_A." in name else tensor.unflatten(1, (-1, count)).unbind(2)
            split.update({f"{name}[{expert}]": part for expert, part in enumerate(parts)})
    return split


def logits(model, **arguments):
    with torch.no_grad():
        return {"logits": whole(model(input_ids=tokens(), **arguments).logits)}


def apply(backend=BACKEND, disable=(), **options):
    return moepatch.apply(backend=backend, disable=[*OTHER_GROUPS, *disable], **options)


def counted(group, key):
    """The group's "calls" or "fallbacks", less those of adapters on dense Linears."""
    rows = [patch for patch in patches() if patch["group"] == group and patch["target"] != DENSE]
    return dict(sum((Counter(patch[key]) for patch in rows), Counter()))


def assert_adapters_fused(calls, backend=BACKEND):
    for group in ("experts", "lora"):
        assert (counted(group, "calls"), counted(group, "fallbacks")) == ({backend: calls}, {}), moepatch.status()


def assert_left_to_peft(words):
    reasons = counted("lora", "fallbacks")
    assert reasons and all(words in reason for reason in reasons), moepatch.status()
    assert not counted("lora", "calls")
