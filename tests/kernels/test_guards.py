"""Uses of autograd that a kernel cannot see: each gives stock's numbers, or stops with its cause."""

import gc

import pytest
import torch
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import moepatch
from moepatch import ops
from tests.kernels.harness import Layer, new_site, randn
from tests.machine import DEVICE
from tests.tiny import GROUPS, assert_close, gradients, groups_run_on, tiny_model


def experts(x):
    torch.manual_seed(1)
    layer = Layer(5, 64, 48, 4, 2, torch.float32)
    return layer.op(new_site(), x, *layer.inputs[1:])


def rope(x):
    table = torch.full((1, 5, 64), 0.5, device=DEVICE)
    return ops.rope(new_site(), x[None, None], None, table, table, ops.RopeStyle())[0]


OPS = {
    "experts": experts,
    "rms_norm": lambda x: ops.rms_norm(new_site(), x, torch.ones(64, device=DEVICE), 1e-6, ops.NormStyle()),
    "router": lambda x: ops.route(new_site(), x, 2, True, x.dtype)[0],
    "rope": rope,
    "swiglu": lambda x: ops.swiglu(new_site(), x, x),
}


@pytest.mark.parametrize("op", OPS)
def test_a_gradient_that_is_a_pending_collective(op):
    x = randn(5, 64).requires_grad_()
    out = OPS[op](x)
    upstream = torch.randn_like(out)
    (plain,) = torch.autograd.grad(out, x, upstream, retain_graph=True)
    assert torch.equal(torch.autograd.grad(out, x, AsyncCollectiveTensor(upstream), retain_graph=True)[0], plain)
    with pytest.raises(moepatch.KernelError, match="TwoTensor"):
        torch.autograd.grad(out, x, TwoTensor(upstream, upstream))


@pytest.mark.parametrize("op", ["experts", "rms_norm"])
def test_an_input_that_is_overwritten_under_checkpointing_is_refused(op):
    def residual(x):
        h = x.clone()
        h += OPS[op](h)
        return h.sin()

    out = checkpoint(residual, randn(5, 64).requires_grad_(), use_reentrant=False)
    with pytest.raises(moepatch.KernelError, match="modified in place"):
        out.sum().backward()


@pytest.mark.parametrize("op", ["experts", "rms_norm"])
def test_checkpointing_still_frees_the_input(op):
    storages = []

    def run(x):
        h = x.clone()
        storages.append(StorageWeakRef(h.untyped_storage()))
        return OPS[op](h)

    out = checkpoint(run, randn(5, 64).requires_grad_(), use_reentrant=False)
    gc.collect()
    assert out.requires_grad and storages[0].expired()


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_hook_may_write_to_the_router_logits(checkpointed):
    def cool(module, args, out):
        out[0].div_(4)

    model = tiny_model()
    model.model.layers[1].mlp.gate.register_forward_hook(cool)
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    stock = gradients(model)
    moepatch.apply(backend="triton", strict=True)
    assert_close(gradients(model), stock)
    assert groups_run_on("triton") == GROUPS


def tangent(module, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(module(forward_ad.make_dual(x, x.cos()))).tangent


TRACERS = {
    "forward-mode AD": tangent,
    "torch.jit.trace": lambda module, x: torch.jit.trace(module, x.sin(), check_trace=False)(x),
    "make_fx": lambda module, x: make_fx(module)(x.sin())(x),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_other_tracers_get_the_original_code(tracer):
    norm, x = tiny_model().model.norm.requires_grad_(False), randn(5, 64)
    stock = TRACERS[tracer](norm, x)
    moepatch.apply(backend="triton")
    with pytest.warns(moepatch.MoepatchWarning, match=tracer):
        assert torch.equal(TRACERS[tracer](norm, x), stock)
