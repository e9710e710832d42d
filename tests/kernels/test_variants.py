"""After its first launch a kernel is found by our own key, which must tell apart all that Triton compiles apart."""

import itertools
from types import SimpleNamespace

import torch

from moepatch.cuda import launch


def test_a_launch_reuses_the_kernel_of_its_own_kind_of_arguments_and_no_other(monkeypatch):
    wide, half = torch.zeros(64), torch.zeros(64, dtype=torch.float16)

    def boxes(tensor, rows):
        return launch.Boxes(tensor.view(8, 8), [8, 8], [8, 1], [rows, 8])

    # Two values of each kind.
    kinds = [
        (None, None), (0.5, 1.0), (1, 1), (0, 16), (2, -1), (2**31, 2**40), (2**31 + 1, -(2**31) - 1),
        (wide, wide[4:]), (wide[1:], wide[2:]), (half, half[8:]), (half[1:], half[4:]),
        ((1, 16), (1, 32)), ((16, 1), (0, 1)), ((2,), (3,)),
        *[(boxes(tensor, rows), boxes(tensor.clone(), rows)) for tensor in (wide, half) for rows in (4, 8)],
    ]  # fmt: skip
    numbers, ran = itertools.count(), []

    def compile_next(*_):
        return SimpleNamespace(run=lambda *args: ran.append(args[4]), function=next(numbers), packed_metadata=None)

    gpu = SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    monkeypatch.setattr(launch, "driver", SimpleNamespace(active=gpu))
    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setattr(launch, "_variants", {})
    monkeypatch.setattr(launch, "_through_triton", compile_next)
    kernel = SimpleNamespace(fn=compile_next, params=[SimpleNamespace(is_constexpr=i == 3) for i in range(4)])
    calls = list(itertools.product(kinds, kinds, kinds, [(64, 64), (128, 128)]))
    for which in (0, 1):
        for call in calls:
            launch.launch(kernel, (1,), *[values[which] for values in call])
        assert ran == list(range(which * len(calls)))
