"""In half precision and under autocast, every module returns the dtypes that it does in stock."""

import re
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import moepatch
from moepatch.measure.parity import compare_step
from tests.machine import DEVICE, GPU, HALF
from tests.models.checks import assert_fused, assert_parity, take_gradients
from tests.models.zoo import HIDDEN, SPECIMENS, cases, moe_block, release

# Weights, and the dtype of autocast.
MODES = {
    "bf16": (torch.bfloat16, None),
    "autocast": (torch.float32, torch.bfloat16),
    "bf16-autocast": (torch.bfloat16, torch.bfloat16),
}
# Fusing skips these modules, so a hook on one would send its parent to the original code.
INSIDE_A_FUSED_OP = re.compile(r"act_fn$|experts\.\d|lm_head$")


def dtypes(model, batch, autocast):
    found = {}

    def hook_for(name):
        def hook(module, args, output):
            found[name] = [leaf.dtype for leaf in tree_leaves((args, output)) if torch.is_tensor(leaf)]

        return hook

    modules = [(name, module) for name, module in model.named_modules() if not INSIDE_A_FUSED_OP.search(name)]
    handles = [module.register_forward_hook(hook_for(name)) for name, module in modules]
    with torch.autocast(DEVICE.type, autocast, enabled=autocast is not None):
        loss = model(**batch).loss
    loss.backward()
    for handle in handles:
        handle.remove()
    assert all(gradient.isfinite().all() for gradient in take_gradients(model).values())
    return found


def assert_stock_dtypes(name, weights, autocast, backend):
    if name == "qwen3_vl_moe" and release("<5") and weights == torch.float32:
        pytest.skip("on this release the stock block fails under autocast with fp32 weights")
    specimen = SPECIMENS[name]
    model = specimen.build(weights)
    batch = specimen.batch(model)
    stock = dtypes(model, batch, autocast)
    moepatch.apply(backend=backend, strict=True)
    assert dtypes(model, batch, autocast) == stock
    assert_fused(moepatch.status(model).to_dict(), specimen.calls, backend)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", cases(SPECIMENS))
def test_bf16(name, mode):
    assert_stock_dtypes(name, *MODES[mode], "triton" if GPU else "reference")


@pytest.mark.parametrize("mode", ["fp16", "autocast"])
@pytest.mark.parametrize("name", cases(["qwen3_vl_moe", "qwen3_next", "gpt_oss", "deepseek_v3"]))
def test_fp16_on_the_kernels(name, mode):
    weights, autocast = (torch.float16, None) if mode == "fp16" else (torch.float32, torch.float16)
    assert_stock_dtypes(name, weights, autocast, "triton")


class OneBlock(nn.Module):
    def __init__(self, block, tokens):
        super().__init__()
        self.x, self.block = nn.Parameter(torch.randn(1, tokens, HIDDEN)), block

    def forward(self, direction):
        out = self.block(self.x)
        out = out[0] if isinstance(out, tuple) else out
        return SimpleNamespace(logits=out, loss=(out.float() - direction.float()).square().sum() / HIDDEN)


@pytest.mark.parametrize("name", cases(["qwen3_moe", "qwen3_vl_moe", "gpt_oss", "mixtral", "granitemoe"]))
def test_each_layout_is_as_accurate_as_stock_in_half_precision(name):
    block = moe_block(SPECIMENS[name].build())
    if name == "gpt_oss":
        # The gradient jumps at the clamp, so that one rounding there, stock's or ours, would decide the test.
        block.experts.gate_up_proj_bias.data.mul_(0.05)
    model = OneBlock(block, 128).to(DEVICE, HALF)
    step = compare_step(model, {"direction": torch.randn_like(model.x)}, backend="triton")
    assert_fused(step.status, {"experts": 1, "router": 1})
    assert_parity(step)


@pytest.mark.parametrize("name", cases(["gpt_oss"]))
def test_the_reference_keeps_fp32_biases_out_of_autocast_as_stock_does(name):
    """Rounding the biases, and so the activation, would change the output by about 4e-3."""
    model = SPECIMENS[name].build()
    block, x = moe_block(model), torch.randn(1, 40, HIDDEN, device=DEVICE)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        stock = block(x)[0]
        moepatch.apply(backend="reference", strict=True, disable="router")
        ours = block(x)[0]
    assert any(p["calls"] for p in moepatch.status().to_dict()["patches"] if p["group"] == "experts")
    assert (ours - stock).norm() <= 1e-5 * stock.norm()
