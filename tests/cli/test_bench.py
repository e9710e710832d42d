import pytest
import torch
import transformers

from moepatch.cli import bench
from moepatch.measure import machine, models, speed
from moepatch.measure.presets import CONFIGS, PRESETS
from tests.forks import COMPILING
from tests.machine import GPU
from tests.models import architectures
from tests.tiny import states

QUICK = ("bench", "--model", "tiny", "--layers", 1, "--repeats", 1)


def test_json(cli):
    result = cli(*QUICK, "--tokens", "8, 32", "--length", 16, "--json")
    report = result.json
    assert (result.code, report["version"], report["model"], report["dtype"]) == (0, 1, "tiny", "bfloat16")
    assert report["environment"]["backend"] == ("auto" if GPU else "reference")
    rows = report["results"]
    assert [(row["what"], row["tokens"]) for row in rows] == [("layer", 8), ("layer", 32), ("step", 8), ("step", 32)]
    for row in rows:
        assert row["speedup"] == row["stock"]["ms"] / row["patched"]["ms"]
        assert (row["patched"]["peak_mib"] is not None) == GPU
    assert "step, 32 tokens, patched" in result.err
    assert ("There is no GPU" in result.err) != GPU
    assert states() == {}


def test_text(cli):
    result = cli(*QUICK, "--only", " Layer", "--tokens", 8, "--forward", "--dtype", "FP32")
    title, _, _, header, row, _, last = result.out.splitlines()
    assert ("faster than stock" if GPU else "say nothing about the kernels") in last
    assert result.code == 0
    assert title.startswith("tiny, float32, forward, ")
    assert ("peak MiB" in header) == GPU
    assert row.split()[:2] == ["layer", "8"]
    assert row.split()[4].endswith("x")


def test_uniform_assignment(cli, monkeypatch):
    routed, route = [], speed.random_routing
    monkeypatch.setattr(speed, "random_routing", lambda *args: routed.append(route(*args)) or routed[-1])
    assert cli(*QUICK, "--only", "layer", "--tokens", 12, "--uniform", "--json").json["uniform"] is True
    ((_, ids),) = routed
    assert ids.flatten().bincount().tolist() == [3] * 8
    assert (ids[:, 0] != ids[:, 1]).all()


def test_only_the_patched_side_is_patched(cli, monkeypatch):
    measure, seen = speed.measure, []
    monkeypatch.setattr(speed, "measure", lambda *args: (seen.append(set(states().values())), measure(*args))[1])
    monkeypatch.setenv("MOEPATCH_ENABLE", "experts")
    assert cli(*QUICK, "--only", "step", "--tokens", 8).code == 0
    assert seen == [{"skipped"}, {"active"}]


@pytest.mark.parametrize("groups", ["all", "experts"])
def test_stock_is_not_timed_against_stock(groups, cli, monkeypatch):
    monkeypatch.setenv("MOEPATCH_DISABLE", groups)
    result = cli(*QUICK)
    assert (result.code, result.out) == (2, "")
    assert "nothing to compare" in result.err


@pytest.mark.skipif(GPU, reason="the interpreter refuses bf16, and a GPU does not")
def test_a_fallback_is_not_timed_as_patched(cli, monkeypatch):
    monkeypatch.setenv("MOEPATCH_BACKEND", "triton")
    result = cli(*QUICK, "--only", "layer", "--tokens", 8)
    assert (result.code, result.out) == (1, "")
    assert "cannot run fused" in result.err


@pytest.mark.skipif(GPU, reason="a GPU raises when it is full")
def test_a_model_that_does_not_fit_is_refused(cli, monkeypatch):
    assert machine.free_memory("cpu") > 2**20
    monkeypatch.setattr(machine, "free_memory", lambda device: 2**16)
    result = cli(*QUICK)
    assert result.code == 2
    assert "GiB of memory" in result.err


@pytest.mark.parametrize("text", ["qwen3-30b-a3b", "Qwen/Qwen3-30B-A3B-Instruct-2507", "'Qwen3_30B'\r"], ids=repr)
def test_preset_names_as_people_type_them(text):
    assert bench._model(text) == "qwen3-30b-a3b"


@pytest.mark.parametrize("name", PRESETS)
def test_presets_build_with_their_shapes(name):
    preset, meta = PRESETS[name], torch.device("meta")
    if preset.family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers release has no {preset.family}")
    layer = speed.build_layer(preset, torch.bfloat16, meta)
    matrices = [p for key, p in layer.named_parameters() if "proj" in key and "bias" not in key and "shared" not in key]
    assert sum(matrix.numel() for matrix in matrices) == 3 * preset.experts * preset.hidden * preset.width
    model = models.build(models.preset_config(preset, 4), torch.bfloat16, meta)
    assert (len(model.model.layers), model.lm_head.weight.shape) == (4, (preset.vocabulary, preset.hidden))


# The input's width, the experts, the choices, and the matrices of that many experts with their other size.
PUBLISHED = {
    "deepseek-v3": (7168, 256, 8, 3 * 2048),
    "minimax-m2": (3072, 256, 8, 3 * 1536),
    "deepseek-v4-flash": (4096, 256, 6, 3 * 2048),
    "gemma-4-26b-a4b": (2816, 128, 8, 3 * 704),
    "nemotron-3-nano-30b-a3b": (2688, 128, 6, 2 * 1856),
    "llama-4-scout": (5120, 16, 1, 3 * 8192),
    "dbrx": (6144, 16, 4, 3 * 10752),
    "inkling-2-small": (4608, 384, 8, 3 * 2304),
    "step-3.7-flash": (4096, 288, 8, 3 * 1280),
    "ergo": (8192, 256, 8, 2 * 4096),
    "muse-spark": (4096, 256, 8, 3 * 4096),
}


def published(name):
    architecture = CONFIGS[name]["model_type"].removesuffix("_text")
    return pytest.param(name, marks=architectures.needs(architecture))


@pytest.mark.parametrize("name", [published(name) for name in CONFIGS])
def test_published_configs_keep_their_sizes(name):
    """Most are the defaults of a config class, which a release of transformers could change."""
    hidden, experts, choices, rows = PUBLISHED[name]
    config = models.cut_config(name, 1)
    layer = speed.build_layer(config, torch.bfloat16, torch.device("meta"))
    assert speed.shape_of(layer, config) == (hidden, experts, choices)
    matrices = [p for key, p in getattr(layer, "experts", layer).named_parameters() if "norm" not in key]
    assert sum(matrix.numel() for matrix in matrices) == experts * rows * hidden


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "nemotron-3-nano-30b-a3b"),
        ("meta-llama/Llama-4-Scout-17B-16E", "llama-4-scout"),
        ("someone/tiny-mixtral", "someone/tiny-mixtral"),
        ("allenai/OLMoE-1B-7B-0924", "allenai/OLMoE-1B-7B-0924"),
    ],
)
def test_a_hub_name_is_a_preset_if_there_is_one(text, name):
    assert bench._model(text) == name


def test_a_folder_is_read_even_if_it_has_a_presets_name(cli, tmp_path, monkeypatch):
    models.preset_config(PRESETS["tiny"], 4).save_pretrained(tmp_path / "dbrx")
    monkeypatch.chdir(tmp_path)
    routed, route = [], speed.random_routing
    monkeypatch.setattr(speed, "random_routing", lambda shape, *args: routed.append(shape) or route(shape, *args))
    report = cli(*QUICK, "--model", "dbrx", "--experts", 4, "--tokens", 8, "--json").json
    assert (report["model"], report["experts"], routed) == ("./dbrx", 4, [(64, 4, 2)])
    assert [row["what"] for row in report["results"]] == ["layer", "step"]


@pytest.mark.parametrize("name", architectures.cases(architectures.KINDS))
def test_each_kind_of_experts_gives_its_rows(name, cli, tmp_path):
    architectures.config(name).save_pretrained(tmp_path)
    result = cli(*QUICK, "--model", tmp_path, "--tokens", 8, "--json")
    assert result.code == 0, result.err
    assert [(row["what"], row["speedup"] > 0) for row in result.json["results"]] == [("layer", True), ("step", True)]


def test_a_dense_model_has_no_layer_to_time(cli, tmp_path):
    models.preset_config(PRESETS["tiny"]._replace(family="qwen3"), 1).save_pretrained(tmp_path)
    result = cli(*QUICK, "--model", tmp_path)
    assert result.code == 2
    assert "no experts layer; try --only step" in result.err


@pytest.mark.slow
@pytest.mark.skipif(GPU, reason="needs a machine without a GPU")
def test_a_backend_that_cannot_run_is_refused_before_anything_is_timed():
    result = COMPILING.python("-m", "moepatch", *QUICK, MOEPATCH_BACKEND="triton")
    assert (result.returncode, result.stdout) == (2, "")
    assert "needs CUDA tensors" in result.stderr and "stock" not in result.stderr
