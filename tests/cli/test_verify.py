import json
import shutil

import pytest
import torch
import transformers

from moepatch import ops
from moepatch.cuda import backend as cuda
from moepatch.measure import machine, models, parity
from moepatch.measure.presets import PRESETS
from moepatch.measure.sources import locate
from tests.machine import GPU, python
from tests.models import architectures
from tests.tiny import GROUPS, states, tiny_model

ONE_STEP = ("--steps", 1, "--tokens", 19)
QUICK = ("verify", "--layers", 2, *ONE_STEP, "--json")
REFERENCE = ("--backend", "reference", "--dtype", "fp32", *ONE_STEP)


def groups_run(report, backend):
    return {patch["group"] for patch in report["status"]["patches"] if patch["calls"].get(backend)}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my model")
    torch.manual_seed(0)
    model = tiny_model()
    model.lm_head.weight.data *= 50  # a loss that freshly drawn weights would not give
    model.save_pretrained(folder)
    return folder


@pytest.mark.slow
def test_the_default_passes_and_shows_the_kernels():
    result = python("-m", "moepatch", "verify", TRITON_INTERPRET=None, HF_HUB_OFFLINE=1)
    assert result.returncode == 0, result.stdout + result.stderr
    assert {line.split()[0] for line in result.stdout.splitlines() if line.endswith("  triton")} == GROUPS
    assert "PASSED" in result.stdout
    assert ("in Triton's interpreter" in result.stdout) != GPU


@pytest.mark.slow
@pytest.mark.skipif(GPU, reason="with a GPU, a missing Triton is a failure")
def test_without_triton_the_reference_backend_is_checked(without):
    hidden = without("triton")
    result = python("-m", "moepatch", "verify", "--json", TRITON_INTERPRET=None, **hidden)
    report = json.loads(result.stdout)
    assert (result.returncode, groups_run(report, "reference")) == (0, GROUPS)
    assert "no kernels" in result.stderr
    result = python("-m", "moepatch", "verify", "--backend", "triton", **hidden)
    assert result.returncode == 2
    assert "Triton is not installed" in result.stderr


@pytest.mark.parametrize("factor", [1.0, 1.01], ids=["right", "wrong"])
def test_the_fused_loss_is_checked_however_short_the_batch(factor, cli, monkeypatch):
    kernel = cuda.cross_entropy
    monkeypatch.setattr(cuda, "cross_entropy", lambda *args: factor * kernel(*args))
    monkeypatch.setattr("moepatch.hf.head.checks._LITTLE", 0)  # as if the head were too large for so short a batch
    monkeypatch.setenv("MOEPATCH_DISABLE", ",".join(GROUPS - {"loss"}))
    report = cli(*QUICK, "--dtype", "fp32").json
    assert groups_run(report, "triton") == {"loss"}
    assert report["passed"] == (factor == 1)
    assert any("lm_head.weight" in failure for failure in report["failures"]) == (factor != 1)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_right_kernels_pass(dtype, cli):
    result = cli("verify", "--layers", 2, "--steps", 1, "--dtype", dtype, "--json")
    report = result.json
    assert (result.code, report["version"], report["passed"], report["failures"]) == (0, 1, True, [])
    assert (report["dtype"], report["backend"], report["interpreted"]) == (dtype, "triton", not GPU)
    assert groups_run(report, "triton") == GROUPS
    assert report["steps"][0]["routed_tokens"] == report["tokens"]
    assert states() == {}


def test_random_weights_give_every_expert_tokens(cli, tmp_path, monkeypatch):
    models.preset_config(PRESETS["small"], 3).save_pretrained(tmp_path)
    route, shares = ops.route, []

    def watched(*args):
        scores, ids = route(*args)
        shares.append(ids.flatten().bincount(minlength=16) / (ids.numel() / 16))
        return scores, ids

    monkeypatch.setattr(ops, "route", watched)
    assert cli("verify", tmp_path, "--layers", 3, *REFERENCE, "--tokens", 512).code == 0
    assert len(shares) == 3
    assert torch.stack(shares).min() > 0.2


@pytest.mark.parametrize("index", [int, torch.tensor])
def test_slicing_experts_once_gives_the_bits_of_indexing(index):
    weight, x = torch.nn.Parameter(torch.randn(4, 5, 5)), torch.randn(3, 5)

    def loss():
        return sum((x @ weight[index(expert)]).square().sum() for expert in (0, 3))

    with parity._SliceOnce():
        sliced = loss()
        assert weight[index(0)].grad_fn is weight[index(3)].grad_fn
    assert torch.equal(*(torch.autograd.grad(total, weight)[0] for total in (sliced, loss())))


def spoil_gradient(tensor, change):
    """The same values, with a gradient that goes through `change`."""
    alias = tensor.view_as(tensor)
    alias.register_hook(change)
    return alias


def one_experts_matrix(patch, factor):
    from moepatch.cuda.experts import passes

    right = passes.backward_up

    def wrong(dz, x, up, order, *rest):
        grads = right(dz, x, up, order, *rest)
        grads.matrices[order.counts.argmax()] *= factor
        return grads

    patch.setattr(passes, "backward_up", wrong)


def routing_weights(patch, factor):
    from moepatch.cuda.experts import passes

    right = passes.backward_down

    def wrong(*args):
        found = right(*args)
        return found._replace(scores=found.scores * factor)

    patch.setattr(passes, "backward_down", wrong)


def norm_weight(patch, factor):
    right = cuda.rms_norm

    def wrong(target, x, weight, *rest):
        return right(target, x, spoil_gradient(weight, lambda gradient: gradient * factor), *rest)

    patch.setattr(cuda, "rms_norm", wrong)


def router_choice(patch, factor):
    """One token is denied its best expert. The scores suit the choice, so that only the choice is wrong."""
    right = cuda.route

    def wrong(target, logits, *rest):
        denied = torch.zeros_like(logits)
        denied[3, logits[3].argmax()] = -100
        return right(target, logits + denied, *rest)

    patch.setattr(cuda, "route", wrong)


@pytest.mark.parametrize(
    ("fault", "factor", "dtype", "named"),
    [
        (one_experts_matrix, 1.001, "fp32", "gate_up_proj"),
        (one_experts_matrix, 1.02, "fp16", "worst expert"),
        (routing_weights, 1.001, "fp32", "mlp.gate.weight"),
        (norm_weight, 1.001, "fp32", "model.norm.weight"),
        (norm_weight, float("nan"), "fp16", "model.norm.weight"),
        (router_choice, None, "fp32", "choice of experts"),
    ],
)
def test_a_wrong_kernel_fails(fault, factor, dtype, named, cli, monkeypatch):
    fault(monkeypatch, factor)
    result = cli(*QUICK, "--dtype", dtype)
    assert (result.code, result.json["passed"]) == (1, False)
    assert any(named in failure for failure in result.json["failures"]), result.json["failures"]
    assert groups_run(result.json, "triton") == GROUPS


def test_it_fails_when_nothing_is_fused(cli, monkeypatch):
    monkeypatch.setenv("MOEPATCH_DISABLE", "all")
    result = cli("verify", *ONE_STEP)
    assert result.code == 1
    assert "FAILED:\n  nothing ran on backend triton: MOEPATCH_DISABLE" in result.out


def test_it_fails_when_a_call_falls_back(cli, monkeypatch):
    monkeypatch.setattr(ops, "rms_norm", lambda site, *args, **options: ops.decline(site, "it is too wide"))
    result = cli("verify", "--layers", 2, *REFERENCE, "--json")
    assert result.code == 1
    (failure,) = result.json["failures"]
    assert failure.endswith("RMSNorm.forward ran the original code: it is too wide")


def test_three_steps_by_default(cli):
    result = cli("verify", "--backend", " Reference\r", "--dtype", "fp32", "--tokens", 9)
    assert result.code == 0
    assert [line.split()[0] for line in result.out.splitlines() if " of 1.0e-04: " in line] == ["1", "2", "3"]
    assert "no kernels" in result.out.splitlines()[-1]


def test_a_folders_weights_are_loaded_unless_layers_is_given(cli, saved):
    loaded = cli("verify", saved, *REFERENCE, "--json").json
    built = cli("verify", saved / "config.json", "--layers", 2, *REFERENCE, "--json").json
    for report in (loaded, built):
        assert (report["passed"], report["model"], groups_run(report, "reference")) == (True, str(saved), GROUPS)
    assert loaded["steps"][0]["loss"] > 2 * built["steps"][0]["loss"]


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_layers_needs_only_the_config_of_a_model_too_large_to_load(family, cli, tmp_path, monkeypatch):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers release has no {family}")
    models.preset_config(PRESETS["tiny"]._replace(family=family), 48).save_pretrained(tmp_path)
    monkeypatch.setattr(machine, "free_memory", lambda device: 2**23)
    refused = cli("verify", tmp_path, *REFERENCE)
    assert refused.code == 2
    assert "--layers N" in refused.err
    report = cli("verify", tmp_path, "--layers", 2, *REFERENCE, "--json").json
    assert (report["passed"], report["steps"][0]["routed_tokens"]) == (True, 2 * 19)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", None, "cannot load the weights"),
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1\n", "cannot load the weights"),
        ("config.json", None, "has no config.json"),
        ("config.json", "{", "cannot read a model config"),
        ("config.json", '{"model_type": "unheard_of"}', "unheard_of"),
        ("config.json", '{"model_type": "gpt2"}', "gpt2 is not a supported family"),
        ("config.json", '{"model_type": "vit"}', "not a causal language model"),
    ],
)
def test_a_bad_folder_is_bad_input(name, content, message, cli, saved, tmp_path):
    folder = shutil.copytree(saved, tmp_path / "copy")
    (folder / name).unlink()
    if content is not None:
        (folder / name).write_text(content)
    result = cli("verify", folder, *REFERENCE)
    assert (result.code, result.out) == (2, "")
    assert message in result.err.splitlines()[-1]


def test_an_adapters_folder_is_explained(cli, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    assert "give its base model" in cli("verify", tmp_path).err


@pytest.mark.slow
def test_a_hub_name_that_cannot_be_fetched(tmp_path):
    result = python("-m", "moepatch", "verify", "nobody/nothing", HF_HUB_OFFLINE=1, HF_HOME=tmp_path)
    assert result.returncode == 2
    assert result.stderr.splitlines()[-1].startswith("moepatch: cannot read a model config from 'nobody/nothing'")


@pytest.mark.parametrize(
    "text", ["Qwen/Qwen3-0.6B", ' "Qwen/Qwen3-0.6B"\r', "https://huggingface.co/Qwen/Qwen3-0.6B/tree/main"], ids=repr
)
def test_hub_names_as_people_type_them(text):
    assert locate(text) == "Qwen/Qwen3-0.6B"


@pytest.mark.skipif(GPU, reason="a GPU runs bf16")
def test_bf16_is_refused_in_the_interpreter(cli):
    result = cli("verify", "--dtype", "bf16")
    assert result.code == 2
    assert "use fp16 or fp32" in result.err


@pytest.mark.parametrize("folder", [False, True])
def test_one_layer_is_a_layer_of_experts(folder, cli, saved):
    report = cli("verify", *[saved] * folder, "--layers", 1, *REFERENCE, "--json").json
    assert report["passed"] and groups_run(report, "reference") == GROUPS - {"mlp"}


@pytest.mark.parametrize("name", architectures.cases(architectures.KINDS))
def test_each_kind_of_experts_passes(name, cli, tmp_path):
    architectures.config(name).save_pretrained(tmp_path)
    report = cli("verify", tmp_path, "--layers", 2, *REFERENCE, "--json").json
    assert (report["passed"], report["failures"]) == (True, [])
    assert "experts" in groups_run(report, "reference")


@pytest.mark.parametrize("name", architectures.cases(["mistral_large4"]))
def test_a_fallback_by_design_is_no_failure(name, cli, tmp_path):
    architectures.config(name).save_pretrained(tmp_path)
    report = cli("verify", tmp_path, "--layers", 1, *REFERENCE, "--json").json
    assert report["passed"]
    assert [patch["group"] for patch in report["status"]["patches"] if patch["fallbacks"]] == ["rope"]


def test_it_fails_when_everything_but_the_experts_is_fused(cli, monkeypatch):
    monkeypatch.setattr(ops, "experts", lambda site, *args: ops.decline(site, "by design", expected=True))
    report = cli("verify", "--layers", 2, *REFERENCE, "--json").json
    assert [failure.partition(":")[0] for failure in report["failures"]] == ["the experts did not run fused"]


# One for each way in which a config says which layers have experts, or ties a layer to another.
LAYOUTS = {
    "deepseek_v3": {"num_hidden_layers": 5, "first_k_dense_replace": 3},
    "lfm2_moe": {"num_hidden_layers": 4, "num_dense_layers": 3, "layer_types": ["full_attention"] * 4},
    "glm4_moe_lite": {"num_hidden_layers": 4, "mlp_layer_types": ["dense"] * 3 + ["sparse"]},
    "ernie4_5_moe": {"num_hidden_layers": 4, "moe_layer_start_index": 3, "moe_layer_interval": 4},
    "jamba": {"num_hidden_layers": 4, "expert_layer_period": 4, "expert_layer_offset": 3},
    "llama4": {"num_hidden_layers": 4, "moe_layers": [3]},
    "nemotron_h": {"layers_block_type": ["full_attention", "mlp", "mlp", "moe"]},
    "deepseek_v4": {"num_hidden_layers": 4, "mlp_layer_types": ["hash_moe"] * 3 + ["moe"]},
    "gemma4": {"num_hidden_layers": 6, "num_kv_shared_layers": 2},
    "longcat_flash": {"num_layers": 4},
    "dbrx": {"n_layers": 4},
}


@pytest.mark.parametrize("name", architectures.cases(LAYOUTS))
def test_a_cut_model_runs_and_has_a_router_in_its_last_layer(name, tmp_path):
    architectures.config(name, **LAYOUTS[name]).save_pretrained(tmp_path)
    model = models.build(models.cut_config(str(tmp_path), 2, experts=4), torch.float32, torch.device("cpu"))
    models.fill_blanks(model)
    (layers,) = [module for key, module in model.named_modules() if key.endswith((".layers", ".blocks"))]
    assert len(layers) == 2 and models.moe_blocks(layers[1])
    assert {block.experts.num_experts for block in models.moe_blocks(model)} == {4}
    assert not any("tid2eid" in key for key in layers[1].state_dict())
    model(**models.text_batch(model, torch.arange(3, 50)[None])).loss.backward()
    for key, count in parity._stacked(model).items():  # every expert had tokens
        assert count == 4 and model.get_parameter(key).grad.view(count, -1).any(1).all(), key


@pytest.mark.parametrize("name", architectures.cases(["dbrx", "nemotron_h", "ergo"]))
def test_every_tensor_of_the_experts_is_judged_expert_by_expert(name):
    model = architectures.build(name)
    step = parity.compare_step(model, architectures.batch(name, model), backend="reference")
    judged = {check.name.removesuffix(", worst expert") for check in step.checks if "worst expert" in check.name}
    assert judged == {key for key, _ in model.named_parameters() if ".experts." in key} != set()


@pytest.mark.parametrize("name", architectures.cases(["qwen3_moe"]))
def test_the_default_experts_implementation_is_compared_with_the_eager_one(name):
    model, seen = architectures.build(name), []
    default = model.config._experts_implementation
    model.register_forward_pre_hook(lambda *_: seen.append(model.config._experts_implementation))
    parity.compare_step(model, architectures.batch(name, model), backend="reference")
    assert seen == [default, "eager"]
    assert model.config._experts_implementation == default


@pytest.mark.parametrize("name", architectures.cases(["ergo"]))
def test_a_16_bit_model_with_an_fp32_embedding_is_judged_by_stocks_error(name):
    model = models.build(architectures.config(name), torch.bfloat16, torch.device("cpu"))
    assert next(model.parameters()).dtype == torch.float32
    step = parity.compare_step(model, models.text_batch(model, torch.arange(3, 50)[None]), backend="reference")
    assert all(check.limit > 10 * parity.FP32_LIMIT for check in step.checks if "_proj" in check.name)


def test_a_preset_with_fewer_experts(cli):
    report = cli("verify", "Tiny", "--experts", 4, *REFERENCE, "--json").json
    assert [report[key] for key in ("passed", "model", "layers", "experts")] == [True, "tiny", 2, 4]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--experts", 4), "--experts needs MODEL and --layers"),
        (("tiny", "--experts", 1), "num_experts_per_tok = 2, which must be at most 1"),
        (("deepseek-v3", "--experts", 20), "has 8 groups"),
    ],
)
def test_a_number_of_experts_that_cannot_work(arguments, message, cli):
    result = cli("verify", *arguments, *REFERENCE)
    assert result.code == 2
    assert message in result.err


def test_a_config_that_transformers_cannot_build(cli, tmp_path):
    models.preset_config(PRESETS["tiny"], 1, hidden_act="SILU").save_pretrained(tmp_path)
    result = cli("verify", tmp_path, "--layers", 1, *REFERENCE)
    assert result.code == 2
    assert "cannot build a model from this config: KeyError('SILU')" in result.err


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1.0, 1.05])
def test_a_gradient_of_a_few_numbers_is_judged_over_many_batches(factor, cli, monkeypatch):
    """Here the final norm's is bad luck in the first batch, and is otherwise right, or else wrong by a little."""
    from moepatch.ops import rms_norm as right

    calls = []

    def rms_norm(site, x, weight, *rest, **options):
        calls.append(len(weight))
        scale = 3.0 if len(calls) <= 5 else factor  # a layer has four norms
        last = len(calls) % 5 == 0
        return right(site, x, spoil_gradient(weight, lambda grad: grad * scale) if last else weight, *rest, **options)

    monkeypatch.setattr(ops, "rms_norm", rms_norm)
    monkeypatch.setenv("MOEPATCH_DISABLE", "layer")  # whose steps would do the work of those four
    report = cli(
        "verify", "--layers", 1, "--steps", 1, "--tokens", 64, "--backend", "reference", "--dtype", "bf16", "--json"
    ).json
    (pooled,) = [check for check in report["pooled"] if check["name"] == "model.norm.weight"]
    assert (pooled["error"] <= pooled["limit"]) == (factor == 1)
    assert any("model.norm.weight" in failure for failure in report["failures"]) == (factor != 1)
