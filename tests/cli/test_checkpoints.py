"""`heatmap` and `verify` run on a checkpoint's own weights, or say in one line why they cannot."""

import json

import pytest
import safetensors.torch
import torch

from tests.cli.words import word_tokenizer
from tests.tiny import tiny_model

LAYER = "model.layers.1"
ROUTER, EXPERT = f"{LAYER}.mlp.gate.weight", f"{LAYER}.mlp.experts.3.up_proj.weight"
QUERY = f"{LAYER}.self_attn.q_proj"


@pytest.fixture
def run(cli, tmp_path):
    """Both commands' results for a tiny model, with its weights and its config changed after it was saved."""

    def call(edit=dict, config=None, dtype="fp32", commands=("heatmap", "verify"), **settings):
        torch.manual_seed(0)
        tiny_model(**settings).save_pretrained(tmp_path)
        word_tokenizer().save_pretrained(tmp_path)
        weights, saved = tmp_path / "model.safetensors", tmp_path / "config.json"
        safetensors.torch.save_file(edit(safetensors.torch.load(weights.read_bytes())), weights, {"format": "pt"})
        saved.write_text(json.dumps({**json.loads(saved.read_text()), **(config or {})}))
        (tmp_path / "text").write_text("w1 w2 w3 w4 w5")
        flags = {
            "heatmap": ("--text", tmp_path / "text", "-o", tmp_path / "heat.svg"),
            "verify": ("--backend", "reference", "--steps", 1, "--tokens", 9),
        }
        return [cli(command, tmp_path, "--json", "--dtype", dtype, *flags[command]) for command in commands]

    return call


def assert_refused(results, *words):
    for result in results:
        assert (result.code, result.out) == (2, "")
        line = result.err.splitlines()[-1]
        assert line.startswith("moepatch: ") and all(word in line for word in words), line
        assert "Traceback" not in result.err


def without(start):
    return lambda weights: {key: value for key, value in weights.items() if not key.startswith(start)}


def changed(key, change):
    return lambda weights: {**weights, key: change(weights.get(key)).contiguous()}


def one_number(key, value):
    return changed(key, lambda weight: weight.put(torch.tensor(5), torch.tensor(value)))


BAD_WEIGHTS = {
    "compiled": (lambda weights: {f"_orig_mod.{k}": v for k, v in weights.items()}, "lacks", "such as _orig_mod."),
    "no router": (without(ROUTER), f"lacks {ROUTER}, which would be random"),
    "no expert": (without(f"{LAYER}.mlp.experts.3."), f"{LAYER}.mlp.experts."),
    "half an expert": (without(EXPERT), f"{LAYER}.mlp.experts."),
    "narrow expert": (changed(EXPERT, lambda weight: weight[:5]), f"{LAYER}.mlp.experts.", "shape"),
    "narrow router": (changed(ROUTER, lambda weight: weight[:5]), f"{ROUTER} has another shape"),
    "bias": (changed(f"{QUERY}.bias", lambda _: torch.ones(64)), f"no place for the checkpoint's {QUERY}.bias"),
    "scales": (changed(f"{QUERY}.weight_scale_inv", lambda _: torch.ones(1, 1)), "no place", "weight_scale_inv"),
    "nan": (one_number(ROUTER, float("nan")), f"NaN or infinity in {ROUTER}"),
    "infinity": (one_number(EXPERT, float("-inf")), f"NaN or infinity in {LAYER}.mlp.experts."),
}


@pytest.mark.parametrize("case", BAD_WEIGHTS)
def test_weights_that_did_not_load_or_are_no_numbers(run, case, tmp_path):
    edit, *words = BAD_WEIGHTS[case]
    assert_refused(run(edit), *words)
    assert not (tmp_path / "heat.svg").exists()


def test_overflow_in_fp16(run):
    assert_refused(run(one_number(ROUTER, 1e6), dtype="fp16"), ROUTER, "--dtype bf16")
    large = changed(f"{LAYER}.post_attention_layernorm.weight", lambda weight: weight * 6e4)
    heatmap, verify = run(large, dtype="fp16")
    assert_refused([heatmap], "the router of layer 1 gets or gives NaN or infinity", "--dtype bf16")
    assert_refused([verify], "stock transformers itself gives NaN or infinity", "--dtype bf16")


def test_tied_heads_and_extra_layers_load(run):
    extra = {"mtp.fc.weight": torch.ones(2), "model.layers.2.self_attn.q_proj.bias": torch.ones(2)}
    heatmap, verify = run(lambda weights: {**without("lm_head")(weights), **extra}, tie_word_embeddings=True)
    assert (heatmap.json["towers"]["model"]["tokens"], verify.json["passed"]) == ([6], True)


def test_only_verify_needs_the_head(run):
    heatmap, verify = run(without("lm_head"))
    assert heatmap.json == run(commands=["heatmap"])[0].json
    assert_refused([verify], "lacks lm_head.weight")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"num_experts_per_tok": 9}, "num_experts_per_tok = 9, which must be at most 8"),
        ({"num_experts_per_tok": 0}, "num_experts_per_tok = 0, which must be at least 1"),
        ({"hidden_size": -1}, "hidden_size = -1"),
        ({"num_hidden_layers": 5000}, "at most 1,024"),
        ({"moe_intermediate_size": -1}, "negative dimension -"),
        ({"hidden_size": "64"}, "config"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2."),
        ({"rms_norm_eps": -1.0}, "NaN or infinity"),
    ],
    ids=str,
)
def test_a_bad_config(run, config, words):
    assert_refused(run(config=config), words)


def test_a_config_that_fails_only_in_a_forward(run):
    assert_refused(run(num_key_value_heads=3), "transformers cannot run")
