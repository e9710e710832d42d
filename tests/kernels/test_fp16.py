"""fp16 keeps the bound from one end of its range to the other, wherever eager code stays finite."""

import pytest
import torch

from moepatch.cuda.experts.fp16 import normalised
from tests.kernels.harness import Layer, differentiate, new_site, randn, relative_error
from tests.machine import DEVICE, GPU

SIZES = (512, 256, 256, 4, 2) if GPU else (96, 64, 48, 2, 2)


def eager(layer, x, scores, *rest):
    """As transformers and PEFT compute it: adapters merged into the weights, and scores applied in their own dtype."""
    _, ids, _, experts = layer.arguments(x, scores, *rest)
    stacks = [(w.tensor if w.transposed else w.tensor.mT, lora) for w, _, lora in experts[:2]]
    gate_up, down = (w if a is None else w + (a.a.mT @ a.b * a.scale) for w, a in stacks)
    out = torch.zeros_like(x)
    for e in range(len(down)):
        token, slot = torch.where(ids == e)
        z = x[token] @ gate_up[e]
        if experts.activation.limit is None:
            gate, up = z.chunk(2, 1)
            y = (torch.nn.functional.silu(gate) * up) @ down[e]
        else:
            alpha, limit, z = experts.activation.alpha, experts.activation.limit, z + experts.up.bias[e]
            gate, up = z[:, 0::2].clamp(max=limit), z[:, 1::2].clamp(-limit, limit)
            y = ((up + 1) * gate * torch.sigmoid(gate * alpha)) @ down[e] + experts.down.bias[e]
        out = out.index_add(0, token, (y * scores[token, slot, None]).to(x.dtype))
    return out


def assert_bound_holds(layer, upstream, autocast=False):
    def run(function, inputs=layer.inputs):
        return differentiate(
            torch.autocast(DEVICE.type, torch.float16, enabled=autocast)(function), inputs, [upstream]
        )[0]

    site = new_site()
    ours, stock = run(lambda *inputs: layer.op(site, *inputs)), run(lambda *inputs: eager(layer, *inputs))
    truth = differentiate(layer.reference, [tensor.double() for tensor in layer.inputs], [upstream])[0]
    assert site.calls == {"triton": 1}
    for i, (got, theirs, exact) in enumerate(zip(ours, stock, truth, strict=True)):
        error, limit = relative_error(got, exact), 1.5 * relative_error(theirs, exact)
        assert theirs.isfinite().all() and error <= max(limit, 1e-6), (
            f"result {i}: error {error:.2e}, limit {limit:.2e}"
        )


def largest_upstream(layer, autocast):
    """The highest power of two, as a loss scale, at which eager code has no overflow."""
    base = randn(*layer.inputs[0].shape)
    function = torch.autocast(DEVICE.type, torch.float16, enabled=autocast)(lambda *inputs: eager(layer, *inputs))
    for exponent in range(30, 0, -1):
        upstream = (base * 2.0**exponent).to(layer.inputs[0].dtype)
        if upstream.isfinite().all() and all(
            t.isfinite().all() for t in differentiate(function, layer.inputs, [upstream])[0]
        ):
            return upstream
    raise AssertionError("eager code overflows at every scale")


FORMS = {"plain": {}, "gpt_oss": {"layout": "gpt_oss"}, "lora": {"ranks": (4, 4)}}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("scores", "scale"), [(1e-5, 2.0**10), (1e-3, 2.0**-4), (1.0, 2.0**-16)])
def test_small_scores_and_small_gradients(scores, scale, form):
    layer = Layer(*SIZES, torch.float16, **FORMS[form])
    layer.inputs[0] *= 0.25
    layer.inputs[1] *= scores
    assert_bound_holds(layer, (randn(*layer.inputs[0].shape) * scale).half())


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("autocast", [False, True], ids=["fp16", "autocast"])
def test_the_highest_loss_scale_that_stock_survives(autocast, form):
    """Small inputs and a large down projection make the unweighted gradient the first to overflow."""
    layer = Layer(*SIZES, torch.float32 if autocast else torch.float16, **FORMS[form])
    layer.inputs[0] *= 2.0**-5
    layer.inputs[1] *= 2.0**-9
    layer.inputs[3] *= 8
    assert_bound_holds(layer, largest_upstream(layer, autocast), autocast)


def test_a_b_that_has_barely_left_zero():
    layer = Layer(*SIZES, torch.float32, ranks=(4, 4))
    for b in layer.inputs[5::2]:
        b *= 2e-4
    assert_bound_holds(layer, randn(*layer.inputs[0].shape) * 2.0**-6, autocast=True)


@pytest.mark.parametrize("value", [float("inf"), float("-inf"), float("nan")])
def test_an_overflow_still_shows_for_the_loss_scaler(value):
    layer = Layer(*SIZES, torch.float16)
    upstream = randn(*layer.inputs[0].shape).half()
    upstream[3, 5] = value
    assert not any(grad.isfinite().all() for grad in layer.run([upstream])[0][1:])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, *[torch.bfloat16] * GPU])
@pytest.mark.parametrize(("hidden", "choices"), [(1, 1), (37, 3), (2880, 8), (4096, 4)])
def test_each_tokens_largest_gradient_lands_in_the_middle_of_the_range(hidden, choices, dtype):
    """The first token has no gradient. The others' largest is a power of two, in the last column."""
    exponents = torch.arange(-24, 16, 3) if dtype == torch.float16 else torch.arange(-90, 100, 15)
    largest = 2.0 ** exponents.to(DEVICE)[:, None]
    d_out = torch.rand(len(largest), hidden, device=DEVICE) * largest / 2
    d_out[:, -1:], d_out[0] = largest, 0
    d_out[::2] *= -1
    d_out, scores = d_out.to(dtype), randn(len(largest), choices, dtype=dtype)
    grad, scaled, factors = normalised(d_out, scores)
    assert torch.equal(factors[1:], largest[1:] / 8) and 0 < factors[0] < 1
    assert torch.equal(grad, (d_out / factors).half()) and torch.equal(scaled, scores * factors)
