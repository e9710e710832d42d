"""Run tests on two CPU ranks. All marked tests share one launch, because starting is most of the cost."""

import importlib
import json
import os
import subprocess
import sys
import time
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import moepatch
from tests.machine import environment
from tests.old_gloo import mend_averaging

COLLECTIVE_TIMEOUT = 90
LAUNCH_TIMEOUT = 900


def on_two_ranks(test):
    """The test's body runs in both ranks. It may take parameters that JSON can carry, but no fixtures."""
    test.on_two_ranks = True
    return pytest.mark.slow(test)


def _shared_folder():
    return Path(sys.argv[1])


def saved(model, name):
    """Inside a rank: the folder of a checkpoint that both ranks can load. Both must call this."""
    folder = _shared_folder() / name
    model.save_pretrained(folder, is_main_process=dist.get_rank() == 0)
    dist.barrier()
    return folder


def launch(module, cases, folder):
    """`cases` maps an id to a function's name and its parameters. Returns each id's (outcome, text) on each rank."""
    (folder / "cases.json").write_text(json.dumps([module, cases]))
    processes = []
    try:
        for rank in range(2):
            variables = environment(
                RANK=rank,
                LOCAL_RANK=rank,
                WORLD_SIZE=2,
                LOCAL_WORLD_SIZE=2,
                MASTER_ADDR="127.0.0.1",
                GLOO_SOCKET_IFNAME="lo",
                CUDA_VISIBLE_DEVICES="",
                DS_ACCELERATOR="cpu",
                TRITON_INTERPRET=1,
                HF_HUB_OFFLINE=1,
            )
            with open(folder / f"{rank}.log", "w") as log:
                command = [sys.executable, "-m", __name__, str(folder)]
                processes.append(subprocess.Popen(command, env=variables, stdout=log, stderr=log))
        deadline = time.monotonic() + LAUNCH_TIMEOUT
        while time.monotonic() < deadline:
            codes = [process.poll() for process in processes]
            if any(codes) or None not in codes:
                break
            time.sleep(0.2)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    results = {case: [] for case in cases}
    for rank, process in enumerate(processes):
        path = folder / f"{rank}.json"
        finished = json.loads(path.read_text()) if path.exists() else {}
        log = (folder / f"{rank}.log").read_text()[-4000:]
        for case in cases:
            results[case].append(finished.get(case, ("failed", f"the rank ended with {process.returncode}:\n{log}")))
    return results


def _run(test, parameters):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", moepatch.MoepatchWarning)
            test(**parameters)
    except pytest.skip.Exception as skip:
        return "skipped", str(skip)
    except (Exception, pytest.fail.Exception):
        return "failed", traceback.format_exc()
    finally:
        moepatch.revert()
    return "passed", ""


def _main():
    folder, rank = _shared_folder(), int(os.environ["RANK"])
    name, cases = json.loads((folder / "cases.json").read_text())
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True)  # fills new tensors with NaN, so that reading an unwritten row shows
    module = importlib.import_module(name)
    timeout = timedelta(seconds=COLLECTIVE_TIMEOUT)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=2, rank=rank)
    mend_averaging()
    finished = {}
    for case, (function, parameters) in cases.items():
        finished[case] = _run(getattr(module, function), parameters)
        (folder / f"{rank}.json").write_text(json.dumps(finished))
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    _main()
