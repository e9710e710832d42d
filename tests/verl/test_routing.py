"""Routing replay and load statistics in verl's FSDP2 engine. One launch of `routing_jobs` on two ranks serves all."""

import importlib.util
import json
import subprocess
import sys
import time

import pytest

from tests.machine import environment
from tests.verl.launch import write_models

pytestmark = [pytest.mark.slow, pytest.mark.elsewhere(not importlib.util.find_spec("verl"), reason="run by .ci/verl")]
CHECKS = [
    "r3_packed_and_padded_to_a_bucket",
    "r3_in_padded_rows",
    "r2_records_in_the_order_of_the_batch",
    "r2_in_a_ppo_actor",
    "r2_leaves_a_lora_reference_alone",
    "bad_settings_are_named",
    "ulysses",
    "nothing_is_added_unless_asked",
]


def start(folder, rank):
    variables = environment(
        HOME=folder,
        JOB_FOLDER=folder,
        JOB_MODELS=folder,
        JOB_CHECKS=json.dumps(CHECKS),
        RANK=rank,
        LOCAL_RANK=rank,
        WORLD_SIZE=2,
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=0,
        DIST_INIT_METHOD=f"file://{folder}/rendezvous",
        GLOO_SOCKET_IFNAME="lo",
        VERL_USE_EXTERNAL_MODULES="tests.verl.on_cpu",
        VERL_ENGINE_DEVICE="cuda",
        CUDA_VISIBLE_DEVICES="",
        HF_HUB_OFFLINE=1,
        MOEPATCH_BACKEND="reference",
        MOEPATCH_VERL_LOAD=1,
    )
    with open(folder / f"log-{rank}", "w") as log:
        command = [sys.executable, "-m", "tests.verl.routing_jobs"]
        return subprocess.Popen(command, env=variables, cwd=folder, stdout=log, stderr=log)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("routing")
    write_models(folder)
    processes, deadline = [start(folder, rank) for rank in range(2)], time.monotonic() + 600
    try:
        # A rank that fails would leave the other waiting for it.
        while None in (codes := [p.poll() for p in processes]) and not any(codes) and time.monotonic() < deadline:
            time.sleep(0.2)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return folder


@pytest.mark.parametrize("check", CHECKS)
def test_in_verl(folder, check):
    if not all((folder / f"{check}-passed-{rank}").exists() for rank in range(2)):
        pytest.fail("\n".join((folder / f"log-{rank}").read_text()[-3000:] for rank in range(2)), pytrace=False)
