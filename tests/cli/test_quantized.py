"""`verify` and `bench` on packed experts."""

import pytest
import torch

from moepatch.cuda import backend as cuda
from moepatch.measure import packing
from tests.cli.test_verify import ONE_STEP, groups_run
from tests.machine import DEVICE
from tests.trainers import quantized
from tests.trainers.harness import RELEASE

pytestmark = pytest.mark.elsewhere(RELEASE < (5, 17), reason="needs a recent transformers")


@pytest.mark.parametrize(("name", "most"), [("fp8", 0.03), ("mxfp4", 0.13), ("nvfp4", 0.11), ("int4", 0.11)])
@pytest.mark.parametrize("transposed", [False, True])
def test_packing_keeps_the_values_as_well_as_the_format_can(name, most, transposed):
    matrices = torch.randn(2, 160, 96, device=DEVICE)
    packed = packing.pack(matrices, name, DEVICE, transposed=transposed)
    assert 0.01 < (packed - matrices).norm() / matrices.norm() < most
    assert not packed.packed(transposed).transposed  # so its groups run along the inputs


def test_verify_loads_a_quantised_checkpoint_packed(cli, tmp_path, monkeypatch):
    command = "verify", quantized.write("mxfp4", tmp_path), *ONE_STEP, "--dtype", "fp32", "--json"
    report = cli(*command).json
    assert (report["passed"], report["quantize"]) == (True, "mxfp4"), report["failures"]
    assert "experts" in groups_run(report, "triton")
    # Both sides then get the same wrong weights, so only the comparison with the definition can notice.
    monkeypatch.setattr(cuda, "expand", lambda packed, dtype: 2 * packed.stacked())
    assert any("does not expand" in failure for failure in cli(*command, "--backend", "reference").json["failures"])
    refused = cli(*command, "--quantize", "fp8")
    assert refused.code == 2 and "the checkpoint is mxfp4" in refused.err


def test_verify_packs_random_weights(cli):
    report = cli("verify", "--layers", 1, *ONE_STEP, "--quantize", "INT4", "--dtype", "fp32", "--json").json
    assert (report["passed"], report["quantize"]) == (True, "int4"), report["failures"]


@pytest.mark.parametrize("only", ["layer", "step", "job"])
def test_bench_packs_as_the_checkpoint_does(only, cli, tmp_path, monkeypatch):
    packed, pack = [], packing.pack
    monkeypatch.setattr(packing, "pack", lambda *args, **options: packed.append(args[1]) or pack(*args, **options))
    command = "bench", "--model", quantized.write("fp8", tmp_path), "--only", only, "--tokens", 8, "--repeats", 1
    report = cli(*command, "--json").json
    assert (report["quantize"], packed) == ("fp8", ["fp8"] * 2) and report["results"][0]["speedup"] > 0
    assert cli(*command, "--quantize", "none", "--json").json["quantize"] is None and len(packed) == 2


def test_a_size_that_the_format_cannot_hold_is_named(cli):
    result = cli("bench", "--model", "tiny", "--only", "layer", "--quantize", "mxfp4")
    assert result.code == 2 and "multiple of 32 inputs" in result.err
