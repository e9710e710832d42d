"""Kernels are compiled on threads before their first launch. `test_launch.py` has the test that really compiles."""

import gc
import json
import os
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
from triton import knobs
from triton.runtime._async_compile import active_mode

from moepatch.cuda import launch
from moepatch.cuda.ahead import threads
from tests.forks import COMPILING
from tests.kernels.idle_gpu import join_compilers
from tests.machine import succeed

WAIT = 30


@pytest.mark.parametrize(("ranks", "share"), [(None, 12), ("1", 12), ("4", 3), ("16", 0), ("0", 12), ("many", 12)])
def test_ranks_share_the_cores_that_they_may_use(ranks, share, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(12)))
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    if ranks:
        monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    assert threads.spare_cores() == share


@pytest.fixture
def devices(monkeypatch):
    """Those that the threads have made current."""
    chosen = []
    gpu = SimpleNamespace(set_current_device=chosen.append, launcher_cls=lambda *args: None)
    monkeypatch.setattr(threads, "driver", SimpleNamespace(active=gpu))
    monkeypatch.setattr(threads, "spare_cores", lambda: 4)
    yield chosen
    join_compilers()
    assert knobs.runtime.add_stages_inspection_hook is None and gc.isenabled()


def variant(front_end=lambda: None, rest=lambda: None, gluon=False):
    """Its compilation meets the hook as Triton's does."""

    def compile_it():
        stages = {"ttgir": lambda source, metadata: rest()}
        knobs.runtime.add_stages_inspection_hook(None, stages)
        front_end()
        stages["ttgir"](None, None)
        return SimpleNamespace(src=None, metadata=None)

    def warmup(*args, **options):
        active_mode.get().executor.submit(compile_it)

    return threads.Variant(SimpleNamespace(warmup=warmup, is_gluon=lambda: gluon), (), 4, 3, device=5, key=object())


def test_front_ends_take_turns_slowest_first_and_the_rest_runs_side_by_side(devices):
    order, all_four, ended = [], threading.Barrier(4, timeout=WAIT), []
    threads.compile_together([
        variant(lambda n=n: order.append(n), lambda: ended.append(all_four.wait()), gluon=n in (0, 2)) for n in range(4)
    ])  # fmt: skip
    join_compilers()
    assert (order, len(ended), devices) == ([2, 0, 3, 1], 4, [5] * 4)


def test_a_failure_is_left_to_the_launch_and_stops_no_other_kernel(devices):
    ended = []
    threads.compile_together(
        [variant(rest=lambda: ended.append(1)), variant(lambda: 1 / 0), variant(rest=lambda: 1 / 0)]
    )
    join_compilers()
    assert ended == [1] and not launch.under_way


def test_another_threads_compilation_keeps_its_stages(devices):
    theirs = {"ttgir": None}

    def meanwhile():
        thread = threading.Thread(target=knobs.runtime.add_stages_inspection_hook, args=(None, theirs))
        thread.start()
        thread.join()
        theirs["asked"] = True

    threads.compile_together([variant(meanwhile)])
    assert theirs == {"ttgir": None, "asked": True}


def test_ctrl_c_neither_waits_nor_starts_more_nor_reaches_a_compiler(devices):
    started, raised, codes = [], threading.Event(), []

    def interrupt():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        started.append(raised.wait(WAIT))

    def run_compiler():
        codes.append(subprocess.run([sys.executable, "-Sc", "import os; os.kill(os.getpid(), 2)"]).returncode)

    threads.compile_together([variant(rest=run_compiler)])
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores the signal
    try:
        with pytest.raises(KeyboardInterrupt):
            threads.compile_together([variant(lambda: started.append("second")), variant(interrupt)])
    finally:
        signal.signal(signal.SIGINT, before)
        raised.set()
    join_compilers()
    assert (started, codes) == ([True], [0])


EXPERTS = """
import torch
from torch.utils.checkpoint import checkpoint
from moepatch.cuda.ahead import experts
from tests.kernels.harness import Layer, PackedLayer, new_site
from tests.kernels.idle_gpu import IdleGpu, join_compilers

gpu, bf16 = IdleGpu(builds=False), torch.bfloat16
layers = [
    Layer(80, 256, 256, 8, 8, bf16),
    Layer(80, 256, 256, 4, 2, torch.float16, "transposed", ranks=(16, 8)),
    Layer(80, 192, 64, 4, 2, bf16, "gpt_oss"),
    Layer(1, 128, 64, 4, 2, bf16, "listed"),
    Layer(80, 128, 64, 2, 2, torch.float32, "paired"),
    PackedLayer("bnb_wide", 80, 256, 256, 2, 2, bf16, ranks=(16, 16)),
    PackedLayer("mxfp4", 800, 128, 64, 2, 2, bf16, "gpt_oss"),
]
for number, layer in enumerate(layers):
    site, leaves = new_site(), [tensor.requires_grad_() for tensor in layer.inputs]
    state = torch.get_rng_state()
    with torch.no_grad():
        layer.op(site, *leaves)
    out = checkpoint(layer.op, site, *leaves, use_reentrant=False) if number % 2 else layer.op(site, *leaves)
    assert all(leaf.grad is None for leaf in leaves)
    out.backward(torch.ones_like(out))
    join_compilers()
    assert gpu.ahead == gpu.launched == gpu.launchers, (number, gpu.ahead ^ gpu.launched)
    assert site.calls == {"triton": 2 + number % 2} and torch.equal(state, torch.get_rng_state())

experts._rehearse = lambda *args: rehearsed.append(args)
rehearsed = []
for layer in (layers[-1], Layer(80, 64, 64, 2, 2, bf16, "own_gate"), Layer(80, 64, 64, 2, 2, bf16, "post_norm")):
    layer.op(new_site(), *layer.inputs)
assert not rehearsed
"""
NO_REAL_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.slow
def test_the_experts_compile_ahead_exactly_what_they_launch_and_never_run_the_models_code_for_it():
    COMPILING.succeed("-c", EXPERTS, **NO_REAL_GPU)


JOB = """
import hashlib, json, sys, torch
import moepatch
from moepatch.measure.job import Job, build, config_of
from tests.kernels import idle_gpu

device = torch.device(sys.argv[1])
gpu = idle_gpu.IdleGpu(builds=False) if device.type == "cpu" else None
idle_gpu.give_cores(int(sys.argv[2]))
job = Job(build(config_of("tiny", 5), torch.bfloat16, device))
moepatch.apply(backend="triton", strict=True, disable="loss")
loss = job._forward(job.random_ids(128, 128))
loss.backward()
same = [moepatch.status().to_dict()["patches"], job.random_ids(8, 8).tolist(), job.peak_mib()]
idle_gpu.join_compilers()
if gpu:
    print(json.dumps([same, gpu.built_at_launch, len(gpu.ahead), len(gpu.ahead - gpu.launched)]))
else:
    grads = torch.cat([factor.grad.flatten() for factor in job.optimizer.param_groups[0]["params"]])
    print(json.dumps([same, loss.item(), hashlib.sha256(grads.cpu().numpy()).hexdigest()]))
"""


@pytest.mark.slow
def test_the_job_compiles_its_layers_ahead_and_counts_and_draws_as_on_one_core():
    together, alone = (json.loads(COMPILING.succeed("-c", JOB, "cpu", cores, **NO_REAL_GPU)) for cores in (4, 1))
    same, at_launch, ahead, needless = together
    assert same == alone[0] and alone[2] == needless == 0
    assert ahead + len(at_launch) == len(alone[1]) > 30
    assert set(at_launch) <= {"forward_kernel", "backward_kernel"} and len(at_launch) <= 2  # the model's last norm


SLOW_BACKWARD = """
import threading, torch
import moepatch
from moepatch.cuda import launch
from moepatch.measure.job import Job, build, config_of
from tests.kernels.idle_gpu import IdleGpu

gpu, may_end, slow = IdleGpu(builds=False), threading.Event(), "_input_grad_kernel"
gpu.launcher_cls = lambda source, metadata: metadata.name != slow or may_end.wait(60)
job = Job(build(config_of("tiny", 5), torch.bfloat16, torch.device("cpu")))
moepatch.apply(backend="triton", strict=True, disable="loss")
loss = job._forward(job.random_ids(128, 128))
assert slow in [function.__name__ for function, _ in launch.under_way]
threading.Timer(0.2, may_end.set).start()
loss.backward()
assert may_end.is_set() and slow in dict(gpu.launched) and slow not in gpu.built_at_launch
"""


@pytest.mark.slow
def test_the_first_forward_does_not_wait_for_the_backwards_kernels_and_the_backward_does():
    COMPILING.succeed("-c", SLOW_BACKWARD, **NO_REAL_GPU)


@pytest.mark.gpu
@pytest.mark.large
def test_on_a_gpu_the_first_step_has_the_bits_and_the_peak_that_it_has_on_one_core(tmp_path):
    together, alone = (succeed("-c", JOB, "cuda", n, TRITON_CACHE_DIR=tmp_path / str(n)) for n in (8, 1))
    assert together == alone
