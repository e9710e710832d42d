"""Compile a list of kernels on threads.

Triton's front end is Python, and holds the GIL. The four fifths of the work that follow it release the GIL: MLIR, LLVM,
ptxas, and the C compiler that Triton 3.6 runs for each launcher. Front ends that ran side by side would all end late,
so they take turns, and the kernels that are likely to take longest go first.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import triton
from triton.runtime import driver

from moepatch.cuda.launch import compiling, options_for, under_way
from moepatch.cuda.stages import Stages, editing_stages


class Variant(NamedTuple):
    kernel: Any
    args: tuple[Any, ...]
    warps: int
    stages: int
    device: int
    key: Any
    """As in `launch.under_way`."""


def spare_cores() -> int:
    """This rank's share of the cores that it may run on."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return cores // max(int(ranks), 1) if ranks.isdecimal() else cores


def compile_together(variants: list[Variant]) -> None:
    """Returns when all have passed the front end. Each launch then waits for its own kernel alone."""
    quickest_first = sorted(variants, key=_likely_cost)
    pool = ThreadPoolExecutor(max(spare_cores(), 1), "moepatch-compile", _block_interrupts)
    collects = gc.isenabled()
    try:
        gc.disable()  # A front end makes so many objects that collections would take a quarter of its time.
        with contextlib.suppress(RuntimeError):  # no thread can be started
            for variant in reversed(quickest_first):
                front_end_done = threading.Event()
                under_way[variant.key] = future = pool.submit(_compile, variant, front_end_done)
                future.add_done_callback(functools.partial(under_way.pop, variant.key))  # nobody reads its error
                front_end_done.wait()
    finally:
        if collects:
            gc.enable()
        pool.shutdown(wait=False, cancel_futures=True)


def _likely_cost(variant: Variant) -> tuple[bool, int]:
    """Gluon kernels are the slowest, and each optional argument adds code."""
    return variant.kernel.is_gluon(), sum(value is not None for value in variant.args)


def _block_interrupts() -> None:
    """A terminal sends Ctrl-C to ptxas too, and Triton would print all its input. A child inherits this mask."""
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})


def _compile(variant: Variant, front_end_done: threading.Event) -> None:
    # Triton reads its global hooks before the front end, so they and their locks can be given up as soon as that ends.
    with contextlib.ExitStack() as turn:
        turn.callback(front_end_done.set)
        driver.active.set_current_device(variant.device)
        turn.enter_context(compiling())
        with triton.AsyncCompileMode(_Compiler(turn)):
            variant.kernel.warmup(*variant.args, grid=(1,), **options_for(variant.warps, variant.stages))


class _Compiler:
    """An executor for Triton that compiles at once, in its own thread, and ends the `turn` after the front end.

    Triton calls it when it has named the variant. From 3.7 on, a hook that was set earlier would change that name.
    """

    def __init__(self, turn: contextlib.ExitStack) -> None:
        self._turn, self._thread = turn, threading.get_ident()

    def submit(self, compile_it: Callable[[], Any]) -> Future[Any]:
        self._turn.enter_context(editing_stages(self._edit))
        compiled, future = compile_it(), Future[Any]()
        self._turn.close()  # a kernel from the cache has had no stages
        driver.active.launcher_cls(compiled.src, compiled.metadata)
        future.set_result(compiled)
        return future

    def _edit(self, stages: Stages) -> None:
        name, first = next(iter(stages.items()))

        def stage(source: Any, metadata: Any) -> Any:
            self._turn.close()
            return first(source, metadata)

        if threading.get_ident() == self._thread:  # the hook also meets what other code compiles meanwhile
            stages[name] = stage
