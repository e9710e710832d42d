"""Run an op on the npu backend, and judge it by its plain PyTorch definition."""

import torch

from tests.kernels import harness
from tests.kernels.harness import differentiate, relative_error

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def new_site():
    return harness.new_site("npu")


def assert_matches(op, reference, inputs, *, per_expert=(), autocast=None):
    """The outputs and every gradient, against the reference in fp64.

    fp32 must be within 1e-4. With a 16-bit dtype involved, the limit is 1.5 times the reference's own error in it.
    `per_expert` lists the inputs whose gradient is also judged slice by slice.
    """
    site = new_site()

    def run(function, upstream=None):
        # As in training, only the forward is under autocast.
        return differentiate(torch.autocast("cpu", autocast, enabled=bool(autocast))(function), inputs, upstream)

    ours, upstream = run(lambda *tensors: op(site, *tensors))
    assert site.calls == {"npu": 1}
    stock, _ = run(reference, upstream)
    truth, _ = differentiate(reference, [tensor.double() for tensor in inputs], upstream)
    factor = 1.5 if autocast or any(tensor.dtype != torch.float32 for tensor in inputs) else 0
    for i, (got, theirs, exact) in enumerate(zip(ours, stock, truth, strict=True), len(inputs) - len(ours)):
        what = f"gradient {i}" if i >= 0 else "output"
        assert (got.dtype, got.shape) == (theirs.dtype, theirs.shape), what
        for dims in [None, tuple(range(1, got.ndim))] if i in per_expert else [None]:
            error, stock_error = (float(relative_error(result, exact, dims).max()) for result in (got, theirs))
            assert error <= max(1e-4, factor * stock_error), f"{what}, over axes {dims}"
    return ours


def assert_same_bits(first, second):
    for a, b in zip(first, second, strict=True):
        assert torch.equal(a, b)


def saved_by(function):
    """The tensors that a call keeps for its backward."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        function()
    return saved


class Layer(harness.Layer):
    all_local = False

    def arguments(self, *inputs):
        *call, experts = super().arguments(*inputs)
        return *call, experts._replace(all_local=self.all_local)

    def check(self, **options):
        return assert_matches(self.op, self.reference, self.inputs, per_expert=self.per_expert(), **options)

    def run(self, upstream=None):
        return differentiate(lambda *tensors: self.op(new_site(), *tensors), self.inputs, upstream)


LAYOUTS = ["plain", "transposed", "interleaved", "biased", "gpt_oss", "listed"]


def layer_of(layout, tokens=37, sizes=(64, 48, 8, 2), dtype=torch.float32, **options):
    """`sizes` are H, I, E and K."""
    return Layer(tokens, *sizes, dtype, layout, **options)
