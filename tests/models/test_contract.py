"""Experts that moepatch has never seen: a user's class under `use_experts_implementation`, and a future release's."""

import importlib
import inspect
import json
import sys
import uuid
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.models.qwen3_moe import modeling_qwen3_moe

import moepatch
from moepatch.hf.experts import contract
from tests.forks import WARM
from tests.machine import DEVICE, succeed
from tests.models.checks import assert_same, calls, take_gradients
from tests.models.zoo import only

pytestmark = only(">=5.3", "the decorator has all the flags that these need")
E, H, I = 3, 16, 8
Qwen3MoeExperts = getattr(modeling_qwen3_moe, "Qwen3MoeExperts", None)


def experts_class(**flags):
    from transformers.integrations import use_experts_implementation

    @use_experts_implementation(**flags)
    class Experts(nn.Module):
        """Its gate has a parameter, and its eager code is not its backends' arithmetic."""

        def __init__(self, config):
            super().__init__()
            up, outputs = ("gate_up_proj", 2 * I) if flags.get("has_gate", True) else ("up_proj", I)
            for name, shape in ((up, (outputs, H)), ("down_proj", (H, I))):
                shape = shape[::-1] if flags.get("is_transposed") else shape
                setattr(self, name, nn.Parameter(torch.randn(E, *shape) / 4))
            if flags.get("has_bias"):
                setattr(self, f"{up}_bias", nn.Parameter(torch.randn(E, outputs)))
                self.down_proj_bias = nn.Parameter(torch.randn(E, H))
            self.num_experts, self.act_fn = E, nn.PReLU()

        def _apply_gate(self, gate_up):
            gate, up = gate_up.chunk(2, dim=-1)
            return self.act_fn(gate).clamp(max=0.9) * F.softsign(up)

        def forward(self, hidden_states, top_k_index, top_k_weights):
            return hidden_states * self.act_fn.weight

    return Experts


def build(implementation="grouped_mm", **flags):
    return experts_class(**flags)(SimpleNamespace(_experts_implementation=implementation)).to(DEVICE)


def step(module, function=None):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(9, H, generator=generator).to(DEVICE).requires_grad_()
    scores, ids = torch.rand(9, E, generator=generator).to(DEVICE).topk(2)
    out = (module if function is None else function)(x, top_k_weights=scores.requires_grad_(), top_k_index=ids)
    out.square().sum().backward()
    return {"out": out.detach(), "x": x.grad, **take_gradients(module)}


@pytest.mark.parametrize(
    "flags", [{}, {"has_bias": True, "is_transposed": True}, {"has_gate": False, "has_bias": True}], ids=str
)
def test_a_users_class_is_fused_by_its_flags_and_its_own_gate(flags):
    module = build(**flags)
    stock = step(module)
    moepatch.apply(backend="triton", strict=True)
    assert_same(step(module), stock)
    assert calls("experts") == 1
    assert moepatch.attach(module).to_dict()["unreached"] == []
    moepatch.revert()
    assert all(map(torch.equal, step(module).values(), stock.values()))


def test_it_compiles_as_one_graph():
    module = build()
    stock = step(module)
    moepatch.apply(backend="triton", strict=True)
    assert_same(step(module, torch.compile(module, fullgraph=True, backend="aot_eager")), stock)
    assert calls("experts") == 1


def test_lora_on_it_is_fused():
    peft = pytest.importorskip("peft")
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=targets, init_lora_weights=False)
    block = peft.inject_adapter_in_model(config, nn.ModuleDict({"experts": build()}))
    stock = step(block.experts)
    moepatch.apply(backend="triton", strict=True)
    assert_same(step(block.experts), stock)
    assert (calls("experts"), calls("lora")) == (1, 1)


def test_eager_code_that_is_not_known_runs_as_written():
    module = build("eager")
    stock = step(module)
    moepatch.apply(backend="triton")
    with pytest.warns(moepatch.MoepatchWarning, match="eager code is not one that moepatch knows"):
        assert_same(step(module), stock)
    assert calls("experts") == 0


def test_a_hook_inside_the_gate_sees_what_it_sees_in_stock():
    module, seen = build(), []
    module.act_fn.register_forward_hook(lambda _, args, output: seen.append(args[0].detach()))
    step(module)
    moepatch.apply(backend="triton")
    with pytest.warns(moepatch.MoepatchWarning, match="hook"):
        step(module)
    assert torch.equal(*seen)


def test_a_flag_that_a_newer_release_adds_stops_only_the_modules_that_set_it(monkeypatch):
    assert contract._new_attributes() == ()
    source = inspect.getsource(inspect.getmodule(experts_class().forward.__code__))
    newer = source.replace("    # Sort by expert", "    if self.has_input_scale: ...\n    # Sort by expert")
    monkeypatch.setattr(inspect, "getsource", lambda _: newer)
    found = contract._new_attributes.__wrapped__()
    monkeypatch.undo()
    monkeypatch.setattr(contract, "_new_attributes", lambda: found)
    module = build()
    moepatch.apply(backend="reference", strict=True)
    module.has_input_scale = False
    step(module)
    module.has_input_scale = True
    with pytest.raises(moepatch.FallbackError, match="has_input_scale"):
        step(module)


NEXT_MONTH = """
import json, pathlib, re, shutil, sys, warnings
import torch, transformers.models, moepatch
home, folder = pathlib.Path(transformers.models.__path__[0]), pathlib.Path(sys.argv[1]) / "novel"
folder.mkdir()
source = (home / "qwen3_moe" / "modeling_qwen3_moe.py").read_text()
source = source.replace("from .configuration_", "from ..qwen3_moe.configuration_").replace("current_state", "rows")
source = re.sub("Qwen3Moe(?!Config)", "Novel", source).replace(".pow(2)", ".square()")
source = source.replace("q_embed", "rotated").replace("down_proj = self.down", "y = self.down")
source = source.replace("return down_proj", "return y")
(folder / "modeling_novel.py").write_text(re.sub(r"^ *@auto_docstring\\n", "", source, flags=re.M))
transformers.models.__path__.append(sys.argv[1])
warnings.simplefilter("error", moepatch.MoepatchWarning)
moepatch.apply(backend="reference", strict=True)
from transformers.models.novel.modeling_novel import NovelForCausalLM, Qwen3MoeConfig
sizes = dict(vocab_size=16, hidden_size=16, moe_intermediate_size=8, num_experts=4, num_experts_per_tok=2)
sizes.update(num_hidden_layers=2, mlp_only_layers=[0], intermediate_size=8)
model = NovelForCausalLM(Qwen3MoeConfig(num_attention_heads=2, num_key_value_heads=1, **sizes))
model(torch.arange(5)[None])
report = moepatch.attach(model).to_dict()
own = [p for p in report["patches"] if ".novel." in p["target"] and p["group"] not in ("loss", "layer")]
print(json.dumps([{p["group"]: sum(p["calls"].values()) or p["reason"] for p in own}, report["unreached"]]))
"""


@pytest.mark.slow
def test_next_months_architecture_is_fused_and_its_unknown_functions_are_only_listed(tmp_path):
    groups, unreached = json.loads(WARM.succeed("-c", NEXT_MONTH, tmp_path).splitlines()[-1])
    unknown = "its code is not one that moepatch knows"
    groups.pop("layer", None)  # which steps down, since the norms are not known
    unreached = [m for m in unreached if not m["type"].endswith(("DecoderLayer", "Attention"))]
    assert groups == {"experts": 1, "router": 1, "rope": unknown}
    assert {(m["type"], m["reason"]) for m in unreached} == {("NovelRMSNorm", unknown), ("NovelMLP", unknown)}


REMOTE_MODEL = """
import torch, transformers
class AcmeMoE(transformers.PreTrainedModel):
    config_class = transformers.Qwen3MoeConfig
    def __init__(self, config):
        super().__init__(config)
        self.experts = torch.nn.ModuleList([torch.nn.Linear(2, 2)])
    def forward(self, x):
        return self.experts[0](x)
"""
REMOTE = """
import sys, torch, transformers, moepatch
config = transformers.Qwen3MoeConfig(auto_map={"AutoModel": "modeling_acme.AcmeMoE"}, name_or_path=sys.argv[1])
moepatch.apply(backend="reference", strict=True)
try:
    transformers.AutoModel.from_config(config, trust_remote_code=True)(torch.ones(2))
except moepatch.FallbackError as error:
    print(error)
"""


@pytest.mark.slow
def test_remote_code_whose_experts_stay_unfused_says_so(tmp_path):
    (tmp_path / "acme").mkdir()
    (tmp_path / "acme" / "modeling_acme.py").write_text(REMOTE_MODEL, encoding="utf-8")
    output = succeed("-c", REMOTE, tmp_path / "acme", HF_MODULES_CACHE=tmp_path / "cache", HF_HUB_OFFLINE=1)
    assert "AcmeMoE.forward cannot run fused: its code is not one that moepatch knows" in output


class NotRowwise(nn.Module):
    def forward(self, x):
        return F.dropout(F.silu(x), 0.3) / x.std()


@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm", "eager"])
def test_an_activation_that_mixes_rows_or_draws_noise_gives_stocks_result(implementation, backend):
    module = qwen3_experts(implementation)
    module.act_fn = NotRowwise()
    torch.manual_seed(1)
    stock = step(module)
    moepatch.apply(backend=backend)
    torch.manual_seed(1)
    with pytest.warns(moepatch.MoepatchWarning, match="once for each") if implementation == "eager" else nullcontext():
        assert_same(step(module), stock)
    assert calls("experts") == (implementation != "eager")


def qwen3_experts(implementation, kind=Qwen3MoeExperts):
    config = transformers.Qwen3MoeConfig(num_experts=E, hidden_size=H, moe_intermediate_size=I)
    config._experts_implementation_internal = implementation
    module = kind(config).to(DEVICE)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.25)
    return module


@pytest.mark.parametrize("implementation", ["grouped_mm", "eager"])
@pytest.mark.parametrize("applied_first", [False, True])
def test_a_subclass_that_is_decorated_again(applied_first, implementation):
    from transformers.integrations import use_experts_implementation

    if applied_first:
        moepatch.apply()
    module = qwen3_experts(implementation, use_experts_implementation(type("Mine", (Qwen3MoeExperts,), {})))
    moepatch.revert()
    stock = step(module)
    moepatch.apply(backend="reference", strict=True)
    assert_same(step(module), stock)
    assert calls("experts") == 1


@pytest.mark.parametrize("signature", ["self, x, ids, scores, mask=None", "self, *args, **kwargs"])
def test_the_eager_codes_parameters_do_not_matter_to_the_backends(signature, tmp_path, monkeypatch):
    name = f"modeling_{uuid.uuid4().hex}"
    (tmp_path / f"{name}.py").write_text(
        "from transformers.integrations import use_experts_implementation\n"
        f"from {Qwen3MoeExperts.__module__} import Qwen3MoeExperts as Base\n"
        f"@use_experts_implementation\nclass AcmeExperts(Base):\n    def forward({signature}): ...\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    module = qwen3_experts("grouped_mm", importlib.import_module(name).AcmeExperts)

    def by_keyword(x, **routing):
        return module(hidden_states=x, **routing)

    stock = step(module)
    for registered in (False, True):
        if registered:
            moepatch.register_family(name, like="qwen3_moe")
        moepatch.apply(backend="reference", strict=True)
        assert_same(step(module, by_keyword), stock)
        assert calls("experts") == 1
        moepatch.revert()
    del sys.modules[name]
