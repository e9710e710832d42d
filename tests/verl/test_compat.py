"""The `compat` group on real tensordict and verl. The NPU and vLLM, which cannot be had on a CPU, are stand-ins."""

import importlib.util
import os

import pytest

import moepatch
from tests.machine import ROOT, succeed

OLD_TENSORDICT = os.environ.get("OLD_TENSORDICT")
"""A folder that holds tensordict 0.9."""
needs_verl = pytest.mark.elsewhere(not (importlib.util.find_spec("verl") and OLD_TENSORDICT), reason="run by .ci/verl")
PRELUDE = """
import importlib.machinery, sys, types, torch, moepatch

def install(name, **attributes):
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(attributes, __spec__=importlib.machinery.ModuleSpec(name, None))

def patch(ending):
    (found,) = [p for p in moepatch.status().to_dict()["patches"] if p["target"].endswith(ending)]
    return found["state"], found["reason"]
"""


@pytest.mark.skipif(bool(importlib.util.find_spec("torch_npu")), reason="torch_npu is installed")
def test_without_an_npu_both_are_skipped():
    patches = moepatch.apply(strict=True, enable="compat").to_dict()["patches"]
    found = [p for p in patches if p["group"] == "compat"]
    assert [p["target"].rpartition(".")[2] for p in found] == ["_sync_all", "VLLM_SLEEP_LEVEL"]
    assert all(p["state"] == "skipped" and "torch_npu is not installed" in p["reason"] for p in found)


@needs_verl
@pytest.mark.slow
def test_old_tensordict_waits_for_the_npu_until_reverted():
    script = """
install("torch_npu")
moepatch.apply(strict=True)
from tensordict import TensorDict, TensorDictBase
waits = []
torch.npu = types.SimpleNamespace(is_initialized=lambda: True, synchronize=lambda: waits.append(1))
move = lambda: TensorDict(a=torch.ones(2)).to("cpu")
move()
assert waits == [1] and patch("_sync_all") == ("active", None)
stock = TensorDictBase._sync_all.__wrapped__
moepatch.revert()
move()
assert waits == [1] and TensorDictBase._sync_all is stock

TensorDictBase._sync_all = eval("lambda self: None", {"__name__": "verl"})
moepatch.apply(strict=True)
assert patch("_sync_all") == ("skipped", "verl has already made it wait for the NPU")
"""
    succeed("-c", PRELUDE + script, PYTHONPATH=f"{OLD_TENSORDICT}{os.pathsep}{ROOT}")


@needs_verl
@pytest.mark.slow
def test_current_tensordict_and_the_sleep_level(tmp_path):
    (tmp_path / "vllm-0.18.0.dist-info").mkdir()
    (tmp_path / "vllm-0.18.0.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.18.0\n")
    script = """
import verl.utils.device
install("vllm", LLM=None)
install("vllm.distributed", parallel_state=None)
install("torch_npu")
moepatch.apply(strict=True)
assert patch("_sync_all") == ("skipped", "needs tensordict<0.10.0, found 0.10.0")
import verl.third_party.vllm as home
assert home.VLLM_SLEEP_LEVEL == 2 and patch("LEVEL") == ("skipped", "verl has found no NPU")

# A verl that finds an NPU and still chooses level 2, with copies made before and after the patch.
verl.utils.device.is_npu_available = True
install("verl.early", VLLM_SLEEP_LEVEL=home.VLLM_SLEEP_LEVEL)
moepatch.apply()
install("verl.late", VLLM_SLEEP_LEVEL=home.VLLM_SLEEP_LEVEL)
levels = lambda: [module.VLLM_SLEEP_LEVEL for module in (home, sys.modules["verl.early"], sys.modules["verl.late"])]
assert levels() == [1, 1, 1] and patch("LEVEL") == ("active", None)
moepatch.revert()
assert levels() == [2, 2, 2]

importlib.reload(home)
moepatch.apply(strict=True)
assert patch("LEVEL") == ("skipped", "verl has already set it to 1")
"""
    succeed("-c", PRELUDE + script, PYTHONPATH=f"{tmp_path}{os.pathsep}{ROOT}")
