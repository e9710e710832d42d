"""Run a small program on stock transformers and again under `apply()`, and compare all that it returns."""

import warnings
from collections import Counter

import torch

import moepatch
from tests.machine import DEVICE
from tests.trainers import harness

QWEN = "transformers.models.qwen3_moe.modeling_qwen3_moe"


def model(family="qwen3_moe", backend="eager", **settings):
    """One MoE layer, whose attention any tracer and any kind of backward can follow."""
    built = harness.tiny_model(
        family, **{"num_hidden_layers": 1, "mlp_only_layers": [], "use_cache": False, **settings}
    )
    built.config._attn_implementation = "eager"
    if harness.STACKED:
        built.config._experts_implementation_internal = backend
    return built.train()


def block(*args, **settings):
    return model(*args, **settings).model.layers[0].mlp


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def first(output):
    return output[0] if isinstance(output, tuple) else output


def module_step(module, x=None, between=lambda: None):
    """The output and every gradient. `between` runs after the forward."""
    x = (randn(1, 7, 64) if x is None else x).requires_grad_()
    out = first(module(x))
    between()
    (out * randn(*out.shape, seed=1)).sum().backward()
    return {"out": out.detach(), "x": x.grad, **harness.gradients(module)}


def assert_same(ours, stock, tolerance=harness.TOLERANCE):
    """A gradient that stock leaves `None` must be `None`."""
    assert ours.keys() == stock.keys()
    assert any(torch.is_tensor(value) and value.any() for value in stock.values())
    for name, want in stock.items():
        got = ours[name]
        if torch.is_tensor(want):
            assert (got.dtype, got.shape) == (want.dtype, want.shape), name
            error, size = (got.double() - want.double()).norm(), want.double().norm()
            assert error <= tolerance * size, f"{name}: relative error {error / size:.2e}"
        else:
            assert got is None if want is None else got == want, name


def assert_as_stock(program, *, fused, warned=(), words="", tolerance=harness.TOLERANCE, **options):
    """Exactly the groups `fused` run kernels, and those in `warned` each warn once per patch, with these `words`."""
    stock = program()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", moepatch.MoepatchWarning)
        moepatch.apply(backend="triton", **options)
        assert_same(program(), stock, tolerance)
    messages = [str(warning.message) for warning in seen if warning.category is moepatch.MoepatchWarning]
    assert all(words in message for message in messages), messages
    group_of = {patch["target"]: patch["group"] for patch in harness.patches()}
    targets = Counter(message.split()[1] for message in messages)
    assert {group_of[target] for target in targets} == set(warned) and set(targets.values()) <= {1}, messages
    assert set(harness.calls()) == set(fused), moepatch.status()
    return stock


def differs(results, others):
    """That an interception changes the result at all, without which a test of it would show nothing."""
    return not torch.allclose(results["model.embed_tokens.weight"], others["model.embed_tokens.weight"], rtol=1e-3)
