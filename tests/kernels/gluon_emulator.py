"""Run the Gluon kernels' own source on the CPU, which Triton's interpreter cannot: each role is a thread.

That checks their arithmetic, indices, bounds, messages and barrier counts. It knows nothing of layouts, warps, fences
or the compiler, so it does not replace a run on a GPU.
"""

import functools
import sys
from types import FunctionType, ModuleType

import torch
import triton.language as tl

from tests.kernels.gluon_language import GLOBALS, Descriptor, Pointer, run_cluster


class _Globals(dict):
    """A module's, each translated when it is first read."""

    def __init__(self, module):
        super().__init__(GLOBALS)
        self.module = module

    def __missing__(self, name):
        self[name] = translate(vars(self.module)[name])
        return self[name]

    __getattr__ = dict.__getitem__


_globals_of = functools.cache(_Globals)


def translate(thing):
    if isinstance(thing, tl.constexpr):
        return thing.value
    if isinstance(thing, tl.dtype):
        return getattr(torch, thing.codegen_name())
    if isinstance(thing, ModuleType):
        return _globals_of(thing)
    if isinstance(function := getattr(thing, "fn", None), FunctionType):
        defaults = tuple(map(translate, function.__defaults__ or ()))
        return FunctionType(function.__code__, _globals_of(sys.modules[function.__module__]), None, defaults)
    return thing


def launch(kernel, grid, *args):
    """The two programs of a cluster run together, and the clusters one after the other."""
    args = [
        Pointer(arg) if isinstance(arg, torch.Tensor) else Descriptor(arg) if hasattr(arg, "block_shape") else arg
        for arg in args
    ]
    for first in range(0, *grid, 2):
        run_cluster(functools.partial(translate(kernel), *args), first, *grid)
