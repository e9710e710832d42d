"""Run a test's body on several CPU ranks over gloo. One process does the imports, and the ranks are its forks."""

import atexit
import functools
import gc
import importlib
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import tempfile
import traceback
import warnings
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import moepatch
from moepatch.hf.families import FAMILIES
from moepatch.patching import site
from tests.machine import environment

TIMEOUT = 180
_VARIABLES = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": 1, "HF_HUB_OFFLINE": 1}
_SLOW_IMPORTS = [
    "torch._inductor.config",
    "torch.distributed.checkpoint.state_dict",
    "torch._dynamo",
    "peft",
    "moepatch.cuda.backend",
    *[family.module for family in FAMILIES if family.name in ("qwen3_moe", "qwen3_vl_moe", "gpt_oss")],
]
_worlds = {}


def on_ranks(size=None, preload="tests.parallel.harness"):
    """By default the test's parameter `ranks` gives the size. Its parameters and fixtures must pickle.

    `preload` names a module to import before the fork, if this is the first test of the process to start ranks.
    """

    def decorate(test):
        @functools.wraps(test)
        def in_every_rank(**arguments):
            _run((size or arguments["ranks"], preload), test, arguments)

        return pytest.mark.slow(in_every_rank)

    return decorate


class _World:
    """Ranks that serve one test after another, until one fails and may have left a collective half done."""

    def __init__(self, size, preload):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([preload, *_SLOW_IMPORTS])
        with mock.patch.dict(os.environ, environment(**_VARIABLES)):
            multiprocessing.forkserver.ensure_running()
        self.folder, self.pipes, self.processes = tempfile.TemporaryDirectory(), [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            self.pipes.append(ours)
            self.processes.append(context.Process(target=_serve, args=(theirs, rank, size, self.folder.name)))
            self.processes[-1].start()
            theirs.close()
        atexit.register(self.close)

    def outcomes(self, message):
        for pipe in self.pipes:
            pipe.send(message)
        waiting = list(self.pipes)
        while waiting:
            ready = multiprocessing.connection.wait(waiting, TIMEOUT)
            if not ready:
                yield "failed", f"ranks {[self.pipes.index(pipe) for pipe in waiting]} hang"
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    yield pipe.recv()
                except EOFError:
                    yield "failed", f"rank {self.pipes.index(pipe)} died"

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


def _run(key, test, arguments):
    if key not in _worlds:
        _worlds[key] = _World(*key)
    skipped = None
    for outcome, text in _worlds[key].outcomes((test.__module__, test.__name__, arguments)):
        if outcome == "failed":
            _worlds.pop(key).close()
            pytest.fail(text, pytrace=False)
        skipped = text if outcome == "skipped" else skipped
    if skipped:
        pytest.skip(skipped)


def _serve(pipe, rank, size, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), XDG_RUNTIME_DIR=folder)
    gc.freeze()  # a collection would walk, and so copy, all that was imported
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True)  # fills new tensors with NaN, so that reading an unwritten row shows
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=TIMEOUT), size, rank)
    while True:
        module, name, arguments = pipe.recv()
        try:
            with warnings.catch_warnings(), mock.patch.dict(os.environ):
                warnings.simplefilter("error", moepatch.MoepatchWarning)
                torch.manual_seed(0)
                getattr(importlib.import_module(module), name).__wrapped__(**arguments)
            outcome = "passed", ""
        except pytest.skip.Exception as skip:
            outcome = "skipped", str(skip)
        except (Exception, pytest.fail.Exception):
            outcome = "failed", f"rank {rank}: {traceback.format_exc()}"
        moepatch.revert()
        for counted in site._sites.values():
            counted.forget()
        pipe.send(outcome)
