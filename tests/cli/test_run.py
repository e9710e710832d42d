import json
import os
import socket
import sys
import textwrap
import zipfile

import pytest

from tests.machine import python, succeed

RUN = ("-m", "moepatch", "run")
DESCRIBE = """
import json, sys
main = sys.modules["__main__"]
print(json.dumps({
    "argv": sys.argv, "path": sys.path, "name": __name__, "file": __file__, "package": __package__,
    "spec": __spec__ and __spec__.name, "loader": type(__loader__).__name__, "is_main": vars(main) is globals(),
    "builtins": type(__builtins__).__name__, "globals": sorted(globals()),
}))
"""
OPTIONS = """
import json, moepatch
def options():
    environment = moepatch.status().to_dict()["environment"]
    return [environment["applied"], environment["backend"], environment["strict"], "rope" in environment["groups"]]
"""


def write(path, *parts):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(textwrap.dedent(part) for part in parts))
    return path


@pytest.fixture
def project(tmp_path):
    for name in ("top.py", "package/train.py", "package/__main__.py", "with space/no_suffix"):
        write(tmp_path / name, DESCRIBE)
    write(tmp_path / "package/__init__.py")
    (tmp_path / "link.py").symlink_to("package/train.py")
    with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
        archive.writestr("__main__.py", DESCRIBE)
    return tmp_path


@pytest.mark.parametrize(
    "command",
    [
        ["top.py"],
        ["package/train.py", "--strict", "--backend", "x", "-m", "y", "-h", "--version", "", "a b"],
        ["top.py", "--", "--enable", "--"],
        ["with space/no_suffix"],
        ["link.py"],
        ["package"],
        ["app.zip", "-x"],
        ["-m", "top", "--", "--help"],
        ["-m", "package.train", "--disable=all", "-m", "z"],
        ["-m", "package"],
    ],
    ids=" ".join,
)
def test_the_script_sees_what_plain_python_shows_it(command, project):
    assert json.loads(succeed(*RUN, *command, cwd=project)) == json.loads(succeed(*command, cwd=project))


@pytest.mark.parametrize("command", [["top.py"], ["-m", "top"], ["package"]], ids=" ".join)
def test_safe_path_is_respected(command, project):
    settings = {"cwd": project, "PYTHONSAFEPATH": 1}
    ours, plain = python(*RUN, *command, **settings), python(*command, **settings)
    assert (ours.stdout, bool(ours.returncode)) == (plain.stdout, bool(plain.returncode))


@pytest.mark.parametrize(
    "code",
    [
        "pass",
        "raise SystemExit(7)",
        "import sys; sys.exit('message')",
        "def f():\n    1 / 0\nf()",
        "def broken(:",
        "import moepatch; raise moepatch.OptionError('from the script')",
        "import atexit, pickle\nclass A: pass\natexit.register(lambda: print(len(pickle.dumps(A()))))",
    ],
)
def test_exit_code_and_traceback_are_plain_pythons(code, tmp_path):
    script = write(tmp_path / "train.py", code, "\n")
    ours, plain = python(*RUN, script), python(script)
    errors, summary, _ = ours.stderr.partition("moepatch: no process ran a fused call")
    assert (ours.returncode, ours.stdout, errors) == (plain.returncode, plain.stdout, plain.stderr)
    assert summary


def test_a_missing_import_inside_the_package_is_not_called_a_missing_module(tmp_path):
    write(tmp_path / "package/__init__.py", "import absent_dependency")
    result = python(*RUN, "-m", "package.train", cwd=tmp_path)
    assert result.returncode == 1
    assert "No module named 'absent_dependency'" in result.stderr


def test_options_come_from_flags_and_then_variables(tmp_path):
    script = write(tmp_path / "train.py", OPTIONS, "print(json.dumps(options()))")
    assert json.loads(succeed(*RUN, script)) == [True, "auto", False, True]
    variables = {"MOEPATCH_BACKEND": '"Reference"\r', "MOEPATCH_STRICT": "Yes\r", "MOEPATCH_DISABLE": "RoPE, mlp\r"}
    assert json.loads(python(*RUN, script, **variables).stdout) == [True, "reference", True, False]
    flags = ["--backend=AUTO", "--disable", "mlp", "--strict", "--"]
    assert json.loads(python(*RUN, *flags, script, **variables).stdout) == [True, "auto", True, True]


@pytest.mark.parametrize("method", ["spawn", "forkserver", "fork"])
@pytest.mark.parametrize("target", [["train.py"], ["-m", "train"]], ids=" ".join)
def test_children_and_grandchildren_are_patched(method, target, tmp_path):
    body = f"""
    import multiprocessing, os

    os.environ["PYTHONPATH"] = os.path.dirname(moepatch.__path__[0])  # without run's own folder

    def work(depth):
        print(json.dumps(options()), flush=True)
        if depth:
            child = multiprocessing.get_context({method!r}).Process(target=work, args=(depth - 1,))
            child.start()
            child.join()

    if __name__ == "__main__":
        work(2)
    """
    write(tmp_path / "train.py", OPTIONS, body)
    output = succeed(*RUN, "--backend", "reference", "--disable", "rope", *target, cwd=tmp_path)
    assert [json.loads(line) for line in output.splitlines()] == [[True, "reference", False, False]] * 3


@pytest.mark.slow
def test_an_unmodified_script_trains_fused_under_torchrun(tmp_path):
    script = """
    import json, pathlib, sys
    import torch, torch.distributed as dist
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    dist.init_process_group("gloo")
    config = Qwen3MoeConfig(
        vocab_size=32, hidden_size=32, moe_intermediate_size=16, num_hidden_layers=1, num_attention_heads=2,
        num_key_value_heads=1, num_experts=4, num_experts_per_tok=2,
    )
    model = torch.nn.parallel.DistributedDataParallel(Qwen3MoeForCausalLM(config))
    ids = torch.arange(9)[None] + dist.get_rank()
    model(input_ids=ids, labels=ids).loss.backward()
    patches = sys.modules["moepatch"].status().to_dict()["patches"]
    fused = sorted({patch["group"] for patch in patches if patch["calls"].get("reference")})
    pathlib.Path(f"rank{dist.get_rank()}.json").write_text(json.dumps([sys.argv[1:], fused]))
    dist.destroy_process_group()
    """
    write(tmp_path / "train.py", script)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if os.path.exists("/sys/class/net/lo") else {}
    command = [sys.executable, *torchrun, "train.py", "--strict", "3"]
    result = python(*RUN, "--strict", "--backend", "reference", *command, cwd=tmp_path, **loopback)
    assert result.returncode == 0, result.stderr
    assert result.stderr.endswith(
        "moepatch: ran fused in 2 processes on reference: experts, layer, loss, rms_norm, rope, router\n"
    )
    for rank in range(2):
        seen = json.loads((tmp_path / f"rank{rank}.json").read_text())
        assert seen == [["--strict", "3"], ["experts", "layer", "loss", "rms_norm", "rope", "router"]]
