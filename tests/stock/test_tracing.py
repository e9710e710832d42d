"""What is exported or traced holds PyTorch's own operators: it has every gradient, and runs without moepatch."""

import io

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import moepatch
from tests.stock.harness import assert_as_stock, block, first, model, module_step, randn
from tests.trainers.harness import STACKED

TRACED = {"rms_norm", "router", "experts"} if STACKED else {"rms_norm"}
needs_jit = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")


class Residual(nn.Module):
    """The experts of transformers 4 cannot be exported, with or without moepatch."""

    def __init__(self):
        super().__init__()
        layer = model(backend="batched_mm").model.layers[0]
        self.norm, self.mlp = layer.post_attention_layernorm, layer.mlp if STACKED else nn.Identity()

    def forward(self, x):
        return x + self.mlp(self.norm(x))


@pytest.mark.parametrize("strict", [True, False])
def test_export(strict):
    def program():
        torch.compiler.reset()
        exported = torch.export.export(Residual(), (randn(1, 7, 64, seed=5),), strict=strict)
        operators = {str(node.target) for node in exported.graph.nodes}
        return {**module_step(exported.module()), "operators": operators}

    assert_as_stock(program, fused=(), warned=TRACED, words="torch.export")


@needs_jit
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_routes_its_own_input():
    def program():
        traced = torch.jit.trace(block().eval(), randn(1, 40, 64, seed=5), check_trace=False)
        file = io.BytesIO()
        torch.jit.save(traced, file)
        file.seek(0)
        return {"out": first(torch.jit.load(file)(randn(1, 40, 64, seed=6))).detach()}

    assert_as_stock(
        program, fused=(), warned={"experts", "router"} if STACKED else {"experts", "mlp"}, words="jit.trace"
    )


@needs_jit
@pytest.mark.parametrize("part", ["post_attention_layernorm", "mlp"])
def test_script_reads_the_original_source(part):
    def program():
        torch.jit._recursive.concrete_type_store.type_store.clear()
        return module_step(torch.jit.script(getattr(model(mlp_only_layers=[0]).model.layers[0], part)))

    assert_as_stock(program, fused=())


def test_linear_log_probs_exports():
    class Head(nn.Linear):
        def forward(self, x):
            return moepatch.linear_log_probs(x, self.weight, torch.arange(7, device=x.device)[None]).log_probs

    torch.compiler.reset()
    head = Head(64, 9, bias=False).to(randn(1).device)
    expected = head.weight.detach().requires_grad_()
    (randn(7, 64) @ expected.T).log_softmax(1).diagonal().sum().backward()
    moepatch.apply(backend="triton")
    with pytest.warns(moepatch.MoepatchWarning, match="torch.export"):
        exported = torch.export.export(head, (randn(1, 7, 64, seed=5),), strict=True).module()
    exported(randn(1, 7, 64)).sum().backward()
    torch.testing.assert_close(exported.weight.grad, expected.grad)


def tangent(module, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(module(forward_ad.make_dual(x, x.cos()))).tangent


TRACERS = {
    "forward-mode AD": tangent,
    "make_fx": lambda module, x: make_fx(module)(x.sin())(x),
    "torch.func": lambda module, x: torch.func.vmap(module)(x),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_other_tracers_get_the_original_code(tracer):
    def program():
        return {"out": TRACERS[tracer](model().model.norm.requires_grad_(False), randn(5, 64))}

    assert_as_stock(program, fused=(), warned={"rms_norm"}, words=tracer, tolerance=0)
