"""Settings as people type them, and bad input."""

import subprocess
import sys

import pytest

import moepatch
from moepatch.cli import arguments
from tests.machine import environment, python, succeed


@pytest.mark.parametrize("text", ["16384", "16k", " 16K\r", "16_384", "16,384", "'16384'"], ids=repr)
def test_a_count(text):
    assert arguments.count(text) == 16384


@pytest.mark.parametrize("text", ["1024,4096", "1k, 4k,", "1024 4096\r", '"1k;4k"', "[1024, 4096]"], ids=repr)
def test_a_list_of_counts(text):
    assert arguments.counts(text) == [1024, 4096]


@pytest.mark.parametrize("text", ["fp16", "FP16\r", " half", "torch.float16", '"float16"'], ids=repr)
def test_a_dtype(text):
    assert arguments.dtype(text) == "float16"


BAD_INPUT = [
    ([], "required"),
    (["docter"], "invalid choice"),
    (["doctor", "--pid", "abc"], "'abc' is not a positive whole number"),
    (["verify", "--steps", "0"], "'0' is not a positive whole number"),
    (["verify", "--tokens", "1"], "at least 2"),
    (["verify", "--tokens", "1.5k"], "not a positive whole number"),
    (["verify", "--dtype", "int8"], "not bf16, fp16 or fp32"),
    (["verify", "--backend", "cuda"], "unknown backend 'cuda'"),
    (["verify", "--backend", "npu"], "backend npu needs an Ascend NPU"),
    (["verify", "./missing"], "there is no folder './missing'"),
    (["verify", "runs/today/checkpoint-5"], "there is no folder"),
    (["verify", "Qwen3 30B"], "not a hub name"),
    (["verify", ""], "not a hub name"),
    (["verify", "."], "has no config.json"),
    (["bench", "--model", "mistral"], "choose from qwen3-30b-a3b"),
    (["bench", "--model", "qwen3"], "does not name one preset"),
    (["bench", "--only", "both"], "invalid choice"),
    (["bench", "--tokens", "4,096"], "use spaces"),
    (["bench", "--tokens", "1,024,4096"], "not a positive whole number"),
    (["bench", "--tokens", ""], "not a positive whole number"),
    (["bench", "--tokens", "5000"], "multiple of --length"),
    (["bench", "--skew", "nan"], "not a number from 0 up"),
    (["run"], "needs a command"),
    (["run", "-m"], "needs a command"),
    (["run", "missing.py"], "no such file"),
    (["run", "."], "without a __main__.py"),
    (["run", "no-such-trainer", "train"], "no such file or command"),
    (["run", "-m", "train.py"], "leave out -m"),
    (["run", "--backend", "cuda", "true"], "unknown backend 'cuda'"),
    (["run", "-m", "no_such.module"], "no such module"),
    (["run", "--disable", "swiglu", "-m", "json"], "unknown group 'swiglu'"),
]


@pytest.mark.parametrize(("argv", "message"), BAD_INPUT, ids=[" ".join(argv)[-40:] for argv, _ in BAD_INPUT])
def test_bad_input_is_named_before_torch_is_needed(argv, message, tmp_path, without):
    result = python("-m", "moepatch", *argv, cwd=tmp_path, **without("torch"))
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("command", [["doctor"], ["verify"], ["bench"], ["run", "-m", "json"]], ids=lambda c: c[0])
@pytest.mark.parametrize("variable", ["MOEPATCH_DISABLE", "MOEPATCH_BACKEND"])
def test_a_bad_variable_is_named(command, variable, without):
    result = python("-m", "moepatch", *command, **without("torch"), **{variable: "nonsense"})
    assert result.returncode == 2
    assert result.stderr.startswith(f"moepatch: {variable} names the unknown")
    assert len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize("command", ["doctor", "verify", "bench", "heatmap", "run"])
def test_help(command, cli):
    assert command in cli("--help").out
    result = cli(command, "--help")
    assert result.code == 0
    assert result.out.startswith(f"usage: moepatch {command}")


def test_version():
    assert succeed("-m", "moepatch", "--version") == f"moepatch {moepatch.__version__}\n"


def test_a_reader_that_stops_early_is_no_error():
    code = "from moepatch.cli.arguments import show; show([['line'] * 10**6])"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], env=environment(), **pipes) as child:
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", 0)
