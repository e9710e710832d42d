"""After its first launch a kernel is found by our own key, which must tell apart all that Triton compiles apart."""

import itertools
from types import SimpleNamespace

import torch
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from moepatch.cuda import launch


def any_kernel(first, second, SIZE: tl.constexpr):
    pass


def test_a_launch_gets_the_kernel_that_triton_would_have_chosen(monkeypatch):
    wide, half = torch.zeros(64), torch.zeros(64, dtype=torch.float16)
    values = [
        None, 0.5, 1.0, 0, 1, 2, 8, 16, -1, -16, 2**31 - 1, 2**31, 2**31 + 1, 2**40, -(2**31), -(2**31) - 1,
        wide, wide[1:], wide[2:], wide[4:], half, half[1:], half[4:], half[8:],
        (1, 16), (1, 32), (16, 1), (0, 1), (2,), (3,), (2**31, 2),
        *[launch.Boxes(tensor.view(8, 8), [8, 8], [8, 1], [rows, 8]) for tensor in (wide, half) for rows in (4, 8)],
    ]  # fmt: skip
    kernel = JITFunction(any_kernel)
    bind = create_function_from_signature(kernel.signature, kernel.params, make_backend(GPUTarget("cuda", 90, 32)))
    compiled, ran = [], []

    def specialisation(args):
        return repr(bind(*args)[1])

    def compile_for(kernel, grid, args, *_):
        compiled.append(args)
        ran.append(specialisation(args))
        return SimpleNamespace(run=lambda *given: ran.append(given[4]), function=ran[-1], packed_metadata=None)

    gpu = SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    monkeypatch.setattr(launch, "driver", SimpleNamespace(active=gpu))
    monkeypatch.setattr(launch, "_NEVER_DIRECT", False)
    monkeypatch.setattr(launch, "_variants", {})
    monkeypatch.setattr(launch, "_through_triton", compile_for)
    calls = list(itertools.product(values, values, [64, 128]))
    for args in calls:
        launch.launch(kernel, (1,), *args)
    assert ran == [specialisation(args) for args in calls]
    # Ours may be finer than Triton's, but a key that never matched would pass the line above too.
    assert len(set(ran)) <= len(compiled) < len(calls) / 2
