"""Where the tests run."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import torch

from moepatch.hf.layer import parts
from tests.interpreter import speed_up

ROOT = Path(__file__).parent.parent
GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
# The interpreter cannot do bf16.
HALF = torch.bfloat16 if GPU else torch.float16
DTYPES = [torch.bfloat16, torch.float16, torch.float32] if GPU else [torch.float16, torch.float32]

# Here, and not in conftest.py, so that the ranks that tests start get it too.
if os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton"):
    speed_up()

parts.WORTH_RECORDING = 1  # so that the tests' few layers are replayed, as a real model's are

LOOPBACK_ONLY = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
"""Put before a command, this runs it in a network namespace of its own."""


def environment(**variables):
    """For a child process that imports this checkout. A value of None unsets the variable."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    merged = {**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", **variables}
    return {name: str(value) for name, value in merged.items() if value is not None}


def python(*args, cwd=None, timeout=600, **variables):
    command = [sys.executable, *map(str, args)]
    return subprocess.run(
        command, cwd=cwd, env=environment(**variables), capture_output=True, text=True, timeout=timeout
    )


def succeed(*args, **options):
    result = python(*args, **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    return result.stdout
