"""An H100 for CPU tensors, on which a launch does nothing. All that comes before the launch is real."""

import hashlib
import threading
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from moepatch.cuda import device, limits
from moepatch.cuda.ahead import collect, threads
from moepatch.cuda.replay import launches, recording


def give_cores(count):
    collect.spare_cores = threads.spare_cores = lambda: count


def join_compilers():
    for thread in threading.enumerate():
        if thread.name.startswith("moepatch-compile"):
            thread.join(60)
            assert not thread.is_alive()


class IdleGpu:
    """Its sets hold each kernel's name and hash. Unless it `builds`, a compilation does nothing either."""

    def __init__(self, builds):
        self.ahead, self.launched, self.launchers = set(), set(), set()
        self.loaded, self.built_at_launch = [], []
        """The second has the names of those that a launch did not find in Triton's cache."""
        triton.runtime.driver.set_active(self)
        device._describe = lambda _: device.real_gpu(90, 132, 50 * 2**20)
        limits.device_problem = recording.device_problem = lambda *args: None
        torch.cuda.current_device = self.get_current_device
        launches._KNOWN_LAUNCHER = False
        CompiledKernel._init_handles = lambda kernel: self._load(kernel)
        if builds:
            triton.knobs.compilation.listener = lambda **event: self._note(event["metadata"], event["cache_hit"])
        else:
            triton.compiler.compile = self._skip_compiling
        give_cores(4)

    get_current_device = get_current_stream = set_current_device = staticmethod(lambda *args: 0)
    get_current_target = staticmethod(lambda: GPUTarget("cuda", 90, 32))

    def launcher_cls(self, source, metadata):
        self.launchers.add((metadata.name, metadata.hash))

    def _note(self, metadata, is_cached):
        if threading.current_thread() is not threading.main_thread():
            self.ahead.add((metadata["name"], metadata["hash"]))
        elif not is_cached:
            self.built_at_launch.append(metadata["name"])

    def _load(self, kernel):
        self.loaded.append(kernel)
        kernel.module = True
        kernel._run = lambda *args: self.launched.add((kernel.metadata.name, kernel.metadata.hash))

    def _skip_compiling(self, source, target, options, **others):
        metadata = SimpleNamespace(name=source.name, hash=hashlib.sha256(f"{source.hash()}{options}".encode()).digest())
        self._note(vars(metadata), (metadata.name, metadata.hash) in self.ahead)
        kernel = SimpleNamespace(src=source, metadata=metadata, function=None, packed_metadata=None)
        self._load(kernel)
        kernel.run, kernel.launch_metadata = kernel._run, lambda *args: None
        return kernel
