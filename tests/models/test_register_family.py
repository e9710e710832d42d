"""A user's own modeling module: a renamed copy of a built-in one, with or without changes."""

import contextlib
import importlib
import inspect
import re
import sys
import uuid

import pytest
import torch

import moepatch
from moepatch.hf import patches
from moepatch.hf.families import FAMILIES, NEWEST_TESTED
from moepatch.hf.head.lazy import is_unread
from moepatch.measure.parity import compare_step
from moepatch.patching import state
from moepatch.patching.manifest import Manifest
from tests.machine import DEVICE, GPU, ROOT, succeed
from tests.models.checks import assert_fused, assert_parity, assert_same, calls, take_gradients, train_step
from tests.models.zoo import SPECIMENS, cases, only, release, text_batch

FAMILY = {family.name: family for family in FAMILIES}


@pytest.fixture(autouse=True)
def own_manifest(monkeypatch):
    """A registration lasts for the process, and would show in the status of every later test."""
    for entry in state.manifest.entries:  # the new manifest takes these sites over, and must give them back
        for name in ("snapshot", "on_news"):
            monkeypatch.setattr(entry.site, name, getattr(entry.site, name))
    monkeypatch.setattr(state, "manifest", Manifest(patches.built_in()))
    state.manifest.add_finder(patches.FINDER)
    yield
    moepatch.revert()


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def write(source):
        names.append(f"modeling_{uuid.uuid4().hex}")
        (tmp_path / f"{names[-1]}.py").write_text(source, encoding="utf-8")
        importlib.invalidate_caches()
        return names[-1]

    yield write
    for name in names:
        sys.modules.pop(name, None)


def forked_source(like="qwen3_moe", prefix="Acme"):
    source = inspect.getsource(importlib.import_module(FAMILY[like].module))
    source = re.sub(rf"{FAMILY[like].prefix.removesuffix('Text')}(?!\w*Config\b)", prefix, source)
    source = source.replace("from ... import", "from transformers import")
    source = source.replace("from ...", "from transformers.").replace("from ..", "from transformers.models.")
    source = source.replace("from .configuration_", f"from transformers.models.{like}.configuration_")
    # Newer releases look a model's towers up by their config, which would lead back to the built-in classes.
    source = source.replace("AutoModel.from_config(config.text_config)", f"{prefix}TextModel(config.text_config)")
    source = source.replace("AutoModel.from_config(config.vision_config)", f"{prefix}VisionModel(config.vision_config)")
    return re.sub(r"^ *@auto_docstring(\((.|\n)*?\))?\n(?= *(@|class |def ))", "", source, flags=re.M)


def edited(source, old, new):
    assert old in source
    return source.replace(old, new)


def build(module, like="qwen3_moe"):
    stock = SPECIMENS[like].build()
    kind = re.sub(FAMILY[like].prefix.removesuffix("Text"), "Acme", type(stock).__name__)
    model = getattr(importlib.import_module(module), kind)(stock.config).to(DEVICE).train()
    model.load_state_dict(stock.state_dict())
    return model


def states(module):
    rows = moepatch.status().to_dict()["patches"]
    return {(row["group"], row["state"]) for row in rows if row["target"].startswith(f"{module}.")}


@pytest.mark.parametrize(
    "like", cases(["qwen3_moe", "qwen3_vl_moe", "gpt_oss", "mixtral", "deepseek_v3", "qwen3_next"])
)
def test_a_fork_runs_fused(like, write_module):
    module = write_module(forked_source(like))
    model = build(module, like)
    moepatch.register_family(module, like=like)
    step = compare_step(model, SPECIMENS[like].batch(model), backend="triton" if like == "qwen3_moe" else "reference")
    assert_fused(step.status, SPECIMENS[like].calls, "triton" if like == "qwen3_moe" else "reference")
    assert_parity(step)
    assert all(row["target"].startswith(module) for row in step.status["patches"] if row["calls"])


def test_it_takes_effect_at_once_and_outlasts_revert(write_module):
    module = write_module(forked_source())
    model = build(module)
    moepatch.apply(backend="reference", strict=True)
    assert "register_family" in str(moepatch.status(model))
    for _ in range(2):
        moepatch.register_family(sys.modules[module], like=" Qwen3-MoE ")
    model(**text_batch())
    assert calls("experts") == 1
    moepatch.revert()
    assert not hasattr(sys.modules[module].AcmeRMSNorm.forward, "__wrapped__")
    moepatch.apply(backend="reference", strict=True)
    model(**text_batch())
    assert_fused(moepatch.status(model).to_dict(), SPECIMENS["qwen3_moe"].calls, "reference")


NORM_FORWARD = re.compile(r"(class AcmeRMSNorm.*?\n)(    def forward)", re.S)
CHANGES = {
    "body": ("rms_norm", lambda s: edited(s, "hidden_states.pow(2).mean(", "hidden_states.abs().mean(")),
    "helper": ("rope", lambda s: edited(s, "torch.cat((-x2, x1), dim=-1)", "torch.cat((x2, -x1), dim=-1)")),
    "decorator": ("rms_norm", lambda s: NORM_FORWARD.sub(r"\1    @torch.no_grad()\n\2", s, count=1)),
    "routing": (
        "router" if release(">=5") else "experts",
        lambda s: edited(s, "if self.norm_topk_prob:", "if not self.norm_topk_prob:"),
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_function_stays_as_written(change, write_module):
    group, edit = CHANGES[change]
    module = write_module(edit(forked_source()))
    model = build(module)
    stock = train_step(model, text_batch())
    moepatch.register_family(module, like="qwen3_moe")
    with pytest.raises(moepatch.PatchError, match=module):
        moepatch.apply(strict=True)
    with pytest.warns(moepatch.MoepatchWarning, match=module):
        moepatch.apply(backend="reference")
    assert_same(train_step(model, text_batch()), stock)
    assert (group, "skipped") in states(module)
    assert calls(group) == 0 and calls("mlp") > 0


def test_changed_expert_arithmetic_is_never_fused(write_module):
    """On transformers 4 the block is unchanged, and the change is in the class of its experts."""
    module = write_module(forked_source().replace("self.act_fn(", "2 * self.act_fn("))
    model = build(module)
    stock = train_step(model, text_batch())
    moepatch.register_family(module, like="qwen3_moe")
    with pytest.warns(moepatch.MoepatchWarning, match="not one that moepatch knows"):
        moepatch.apply(backend="reference")
        assert_same(train_step(model, text_batch()), stock)
    assert calls("experts") == 0


def test_a_strict_registration_that_fails_leaves_nothing(write_module):
    module = write_module(CHANGES["body"][1](forked_source()))
    moepatch.apply(strict=True)
    with pytest.raises(moepatch.PatchError, match="AcmeRMSNorm"):
        moepatch.register_family(module, like="qwen3_moe")
    assert states(module) == set()
    assert not hasattr(sys.modules[module].AcmeMLP.forward, "__wrapped__")


def test_two_prefixes_need_a_choice(write_module):
    module = write_module(forked_source() + forked_source(prefix="Other"))
    with pytest.raises(moepatch.OptionError, match=r"Acme, Other.*prefix="):
        moepatch.register_family(module, like="qwen3_moe")
    moepatch.register_family(module, like="qwen3_moe", prefix="Other")
    moepatch.apply(strict=True)
    patched = [hasattr(getattr(sys.modules[module], f"{p}MLP").forward, "__wrapped__") for p in ("Acme", "Other")]
    assert patched == [False, True]


def test_a_subclass_of_a_built_in_class_needs_no_registration(write_module):
    source = f"from {FAMILY['qwen3_moe'].module} import Qwen3MoeRMSNorm\nclass AcmeRMSNorm(Qwen3MoeRMSNorm): ..."
    module = write_module(source)
    moepatch.apply(backend="reference", strict=True)
    importlib.import_module(module).AcmeRMSNorm(8)(torch.ones(2, 8))
    assert calls("rms_norm") == 1
    with pytest.raises(moepatch.OptionError, match="defines none"):
        moepatch.register_family(module, like="qwen3_moe")


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        ("json", {"like": "llama"}, "not a built-in family.*qwen3_moe"),
        ("json", {"like": None}, "not a built-in family"),
        ("json", {"like": "qwen3_moe"}, "defines none"),
        ("no_such_modeling_module", {"like": "qwen3_moe"}, "cannot import"),
        ("", {"like": "qwen3_moe"}, "cannot import"),
        ("./modeling_acme.py", {"like": "qwen3_moe"}, "cannot import"),
        (torch.nn.Linear, {"like": "qwen3_moe"}, "a module or its name"),
        (torch.nn.Identity(), {"like": "qwen3_moe"}, "a module or its name"),
        (FAMILY["qwen3_moe"].module, {"like": "qwen3_moe", "prefix": "Acme"}, "prefix 'Acme'"),
        (FAMILY["qwen3_moe"].module, {"like": "qwen3_moe", "prefix": 3}, "prefix 3"),
    ],
)
def test_wrong_input_raises_and_registers_nothing(module, options, message):
    before = [row["target"] for row in moepatch.apply().to_dict()["patches"]]
    with pytest.raises(moepatch.OptionError, match=message):
        moepatch.register_family(module, **options)
    assert sorted(row["target"] for row in moepatch.status().to_dict()["patches"]) == sorted(before)


@pytest.mark.slow
def test_the_example_patches_remote_code(tmp_path):
    output = succeed(ROOT / "examples" / "register_family.py", HF_MODULES_CACHE=tmp_path, HF_HUB_OFFLINE=1)
    for group in ("experts", "router", "rms_norm", "rope"):
        assert re.search(rf"^{group} +acme\.\S+ +\d+ +{'triton' if GPU else 'reference'}$", output, re.M), output
    assert "not reached" not in output
    stock, patched = map(float, re.search(r"loss: stock (\S+), patched (\S+)", output).groups())
    assert patched == pytest.approx(stock, rel=1e-4)


HEAD = """
import torch
import torch.nn.functional as F
from torch import nn
from transformers import Qwen3ForCausalLM
from transformers.modeling_outputs import CausalLMOutput


class AcmeForCausalLM(Qwen3ForCausalLM):
    def forward(self, input_ids, attention_mask, labels=None):
        hidden = self.model(input_ids, attention_mask).last_hidden_state
        {}
        return CausalLMOutput(loss=loss, logits=logits)
"""
LOGITS, LOSS = "logits = self.lm_head(hidden)", "loss = self.loss_function(logits, labels, self.vocab_size)"
OWN_LOSS = "loss = F.cross_entropy(logits[:, :-1].reshape(-1, logits.size(-1)), labels[:, 1:].reshape(-1), {})"
HEADS = {
    "scaled": ([f"{LOGITS} * 3 / 2", LOSS], None),
    "own_loss": ([LOGITS, OWN_LOSS.format("reduction='sum'")], None),
    "smoothed": ([LOGITS, OWN_LOSS.format("label_smoothing=0.1")], "smoothed"),
    "learnt_scale": ([f"{LOGITS} / self.model.norm.weight[0]", LOSS], "other than a positive number"),
    "capped": ([f"{LOGITS} * 3 / 2", "logits = torch.tanh(logits) * 5", LOSS], None),
    "capped_twice": ([LOGITS, "logits = torch.tanh(torch.tanh(logits))", LOSS], "caps the logits twice"),
    "squashed": ([f"{LOGITS}.sigmoid()", LOSS], r"needs the logits .*sigmoid"),
    "z_loss": ([LOGITS, f"{LOSS} + torch.logsumexp(logits, -1).mean()"], "needs the logits .*logsumexp"),
    "masked_in_place": ([LOGITS, "logits[..., 5] = 0", LOSS], r"needs the logits .*\[\.\.\., 5\]"),
    "asked_its_type": ([LOGITS, f"{LOSS} * isinstance(logits, torch.Tensor)"], "needs the logits .*isinstance"),
    "another_mode": ([f"with torch.autocast('cpu', enabled=False): {LOGITS}", LOSS], "needs the logits .*autocast"),
}


on_the_newest = only(f">={NEWEST_TESTED}", "these heads are the same on every release")


def head_of_its_own(write_module, lines):
    module = write_module(HEAD.format("\n        ".join(lines)))
    model = build(module, "qwen3")
    moepatch.register_family(module, like="qwen3")
    return model


def loss_step(model):
    output = model(**text_batch())
    output.loss.backward()
    return output.logits, {"loss": output.loss.detach(), **take_gradients(model)}


@on_the_newest
@pytest.mark.parametrize("head", HEADS)
def test_a_forks_head_is_fused_or_gives_its_own_result(head, write_module):
    lines, words = HEADS[head]
    model = head_of_its_own(write_module, lines)
    stock_logits, stock = loss_step(model)
    with pytest.warns(moepatch.MoepatchWarning, match=words) if words else contextlib.nullcontext():
        moepatch.apply(disable="all", enable="loss", backend="triton")
        logits, ours = loss_step(model)
    assert_same(ours, stock)
    assert calls("loss") == (0 if words else 1)
    assert is_unread(logits) == (not words) and torch.equal(logits, stock_logits)


@on_the_newest
def test_a_head_whose_input_is_overwritten_before_the_loss(write_module):
    """Stock allows that if the head is frozen."""
    model = head_of_its_own(write_module, [LOGITS, "hidden.mul_(2)", LOSS])
    model.lm_head.requires_grad_(False)
    stock_logits, stock = loss_step(model)
    moepatch.apply(disable="all", enable="loss", backend="reference", strict=True)
    logits, ours = loss_step(model)
    assert_same(ours, stock)
    assert is_unread(logits) and torch.equal(logits, stock_logits)


@pytest.mark.parametrize("like", cases(["qwen3_vl_moe"]))
def test_a_forks_copied_head_is_fused(like, write_module):
    module = write_module(forked_source(like))
    model = build(module, like)
    moepatch.register_family(module, like=like)
    moepatch.apply(enable="loss")
    step = compare_step(model, SPECIMENS[like].batch(model), backend="reference")
    assert_fused(step.status, {**SPECIMENS[like].calls, "loss": 1}, "reference")
    assert_parity(step)
