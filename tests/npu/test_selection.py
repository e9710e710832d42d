"""When the backend is chosen, loaded and passed over."""

from types import SimpleNamespace

import pytest
import torch

import moepatch
from moepatch import ops
from tests.kernels.harness import new_site
from tests.machine import succeed
from tests.models.checks import assert_same, train_step
from tests.models.zoo import SPECIMENS, text_batch


def counts(key):
    """The backends, or the reasons, that any patch has counted."""
    return {name for patch in moepatch.status().to_dict()["patches"] for name in patch[key]}


def test_auto_picks_it_for_npu_tensors():
    assert ops.backend_for(new_site("auto"), SimpleNamespace(device=torch.device("npu", 3))) == "npu"


def test_neither_apply_nor_the_backend_imports_torch_npu():
    script = """
import sys, moepatch
moepatch.apply(backend="npu", strict=True)
assert not {"torch_npu", "moepatch.npu"} & set(sys.modules)
import moepatch.npu.backend
print(sorted({"torch_npu", "moepatch.cuda"} & set(sys.modules)))
"""
    assert succeed("-c", script, TORCH_DEVICE_BACKEND_AUTOLOAD=0).strip() == "[]"


def test_cpu_tensors_run_the_original_code_and_start_no_device(monkeypatch):
    monkeypatch.undo()
    model, batch = SPECIMENS["qwen3_moe"].build(), text_batch()
    stock = train_step(model, batch)
    moepatch.apply(backend="npu")
    with pytest.warns(moepatch.MoepatchWarning, match="needs NPU tensors, and got cpu"):
        assert_same(train_step(model, batch), stock)
    assert (counts("calls"), counts("fallbacks")) == (set(), {"the npu backend needs NPU tensors, and got cpu"})
    moepatch.apply(strict=True)
    with pytest.raises(moepatch.FallbackError, match="needs NPU tensors"):
        model(**batch)
    assert not torch.npu.is_initialized()


def test_compiled_code_is_the_original_code_and_eager_calls_stay_fused():
    model = SPECIMENS["qwen3"].build()
    layer = torch.nn.Sequential(model.model.norm, model.model.layers[0].mlp)
    x = torch.randn(5, model.config.hidden_size, requires_grad=True)

    def step(forward):
        out = forward(x)
        return dict(enumerate([out, *torch.autograd.grad(out.square().sum(), [x, *layer.parameters()])]))

    stock = step(layer)
    moepatch.apply(backend="npu")
    with pytest.warns(moepatch.MoepatchWarning, match="does not run under torch.compile"):
        assert_same(step(torch.compile(layer, fullgraph=True, backend="aot_eager")), stock)
    assert (counts("calls"), counts("fallbacks")) == (set(), {"the npu backend does not run under torch.compile"})
    assert_same(step(layer), stock)
    assert counts("calls") == {"npu"}
