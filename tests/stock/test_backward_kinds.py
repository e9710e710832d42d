"""A backward that no kernel can serve takes the plain PyTorch definition, with one warning."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import moepatch
from tests.machine import DEVICE
from tests.models.checks import assert_same
from tests.models.zoo import SPECIMENS, cases
from tests.stock.harness import assert_as_stock, first, model, randn
from tests.trainers.harness import GROUPS, gradients, tiny_model, tokens

BACKWARD = "in a backward pass"


def penalty(loss, parameters):
    """Differentiates a function of all the gradients, which reaches every second derivative."""
    grads = torch.autograd.grad(loss, parameters, create_graph=True, allow_unused=True)
    (loss + sum(grad.sin().sum() for grad in grads if grad is not None)).backward()


def dense_and_sparse():
    return model(num_hidden_layers=2, mlp_only_layers=[0])


@pytest.mark.parametrize(("checkpointed", "layer"), [(False, False), (False, True), (True, True)])
def test_second_derivatives_of_a_whole_model_and_its_loss(checkpointed, layer):
    def program():
        built = dense_and_sparse()
        if checkpointed:
            built.gradient_checkpointing_enable({"use_reentrant": False})
        penalty(built(input_ids=tokens(), labels=tokens()).loss, list(built.parameters()))
        return gradients(built)

    groups = GROUPS | {"loss"}
    warned = groups - {"rope"} if layer else groups  # a step is quiet, and only the last norm is in none
    options = {"enable": "loss", "disable": [] if layer else "layer"}
    assert_as_stock(program, fused=groups, warned=warned, words="create_graph=True", **options)


@pytest.mark.filterwarnings(f"ignore:.*{BACKWARD}:moepatch.MoepatchWarning")
@pytest.mark.parametrize("name", cases(["gpt_oss", "deepseek_v3", "qwen3_next", "qwen4_exp"]))
def test_second_derivatives_of_the_other_forms(name):
    """Biases and clamps, adjacent and partial RoPE, tables with a gradient, and gated and grouped norms."""

    def program():
        torch.manual_seed(0)
        built = SPECIMENS[name].build()
        batch = SPECIMENS[name].batch(built)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            penalty(built(**batch).loss, list(built.parameters()))
        return {key: torch.zeros_like(p) if p.grad is None else p.grad for key, p in built.named_parameters()}

    stock = program()
    moepatch.apply(backend="triton")
    assert_same(program(), stock)
    assert all(p["calls"] for p in moepatch.status().to_dict()["patches"] if p["fallbacks"] and p["group"] != "layer")


def test_second_derivatives_of_adapters():
    from tests.trainers.lora import adapted

    def program():
        built = adapted(model())
        penalty(built(input_ids=tokens(), labels=tokens()).loss, [p for p in built.parameters() if p.requires_grad])
        return gradients(built)

    options = {"disable": "all", "enable": ["experts", "lora"]}
    assert_as_stock(program, fused={"experts", "lora"}, warned={"experts"}, words="create_graph=True", **options)


def batched(out, x, grad):
    return torch.autograd.grad(out, x, torch.stack([grad, grad.cos()]), is_grads_batched=True)[0]


def mapped(out, x, grad):
    return torch.func.vmap(lambda row: torch.autograd.grad(out, x, row)[0])(torch.stack([grad, grad.cos()]))


def dual(out, x, grad):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(torch.autograd.grad(out, x, forward_ad.make_dual(grad, grad.cos()))[0]).tangent


def subclass(out, x, grad):
    return torch.autograd.grad(out, x, TwoTensor(grad, grad.cos()))[0].b


def negated(out, x, grad):
    return torch.autograd.grad(out, x, torch.complex(grad, grad).conj().imag)[0]


def pending(out, x, grad):
    return torch.autograd.grad(out, x, AsyncCollectiveTensor(grad))[0] + 0


def sparse(out, x, grad):
    return torch.autograd.grad(out, x, grad.relu().to_sparse())[0]


def zero(out, x, grad):
    return torch.autograd.grad(out, x, torch._efficientzerotensor(grad.shape, device=DEVICE))[0] + 1


BY_DEFINITION = [batched, mapped, dual, subclass]
BY_KERNELS = [negated, pending, sparse, zero]
AS_DENSE = {
    sparse: lambda out, x, grad: torch.autograd.grad(out, x, grad.relu())[0],
    zero: lambda out, x, grad: x * 0 + 1,
}
"""Stock's own operators do not all take these two."""


def rope(x):
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

    return qwen.apply_rotary_pos_emb(x[None], x[None] * 2, randn(1, 7, 64, seed=2), randn(1, 7, 64, seed=3))[1]


PARTS = {
    "rms_norm": lambda: tiny_model().model.norm,
    "rope": lambda: rope,
    "mlp": lambda: tiny_model().model.layers[0].mlp,
    "experts": lambda: model().model.layers[0].mlp,
}


# Stock has no forward-mode rule for SiLU's backward, and a reshape or a Linear does not take a sparse gradient.
UNUSUAL = [
    (kind, part)
    for kind in BY_DEFINITION + BY_KERNELS
    for part in PARTS
    if kind not in (dual, sparse) or part in ("rms_norm", "rope")
]


@pytest.mark.parametrize(("kind", "part"), UNUSUAL)
def test_unusual_gradients(kind, part):
    kinds = iter([AS_DENSE.get(kind, kind), kind])

    def program():
        x = randn(1, 7, 64).requires_grad_()
        out = first(PARTS[part]()(x))
        return {"x": next(kinds)(out, x, randn(*out.shape, seed=1)).detach()}

    groups = {part, "router"} if part == "experts" else {part}
    assert_as_stock(program, fused=groups, warned=groups if kind in BY_DEFINITION else (), words=BACKWARD)


@pytest.mark.filterwarnings(f"ignore:.*({BACKWARD}|torch.func):moepatch.MoepatchWarning")
@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize("kind", ["second", batched, mapped, subclass, negated, "torch.func"])
def test_linear_log_probs(kind, backend):
    labels = torch.tensor([3, -100, 0, 8, 8], device=DEVICE)

    def plain(x, weight):
        log_p = (x @ weight.T / 0.7).log_softmax(1)
        return (log_p[range(5), labels.clamp(min=0)] - (log_p.exp() * log_p).sum(1)) * (labels >= 0)

    def ours(x, weight):
        return sum(moepatch.linear_log_probs(x, weight, labels, temperature=0.7, entropy=True))

    def run(function):
        x, weight = randn(5, 16).requires_grad_(), (randn(9, 16, seed=1) / 4).requires_grad_()
        if kind == "torch.func":
            return {"weight": torch.func.jacrev(function, 1)(x, weight)}
        if kind == "second":
            penalty(checkpoint(function, x, weight, use_reentrant=False).square().sum(), [x, weight])
            return {"x": x.grad, "weight": weight.grad}
        return {"weight": kind(function(x, weight), weight, randn(5, seed=2))}

    moepatch.apply(backend=backend)
    assert_same(run(ours), run(plain))


def test_strict_raises_in_place_of_the_warning():
    norm, x = model().model.norm, randn(3, 64).requires_grad_()
    moepatch.apply(backend="triton", strict=True)
    with pytest.raises(moepatch.FallbackError, match="create_graph=True"):
        torch.autograd.grad(norm(x).sum(), x, create_graph=True)
