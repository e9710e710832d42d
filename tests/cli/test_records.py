"""The records that running trainers leave, and what `moepatch doctor --pid` makes of them."""

import contextlib
import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import moepatch
from moepatch.patching import records
from tests.machine import environment, python, succeed
from tests.tiny import GROUPS, MODULE, gradients, groups_run_on, tiny_model

WAIT = "import moepatch; moepatch.apply(); print(flush=True); input()"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for name in ("runtime", "temporary"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path / "runtime"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    return tmp_path / "runtime" / f"moepatch-{os.getuid()}"


@contextlib.contextmanager
def trainer(*args, **variables):
    """A process that has applied moepatch and waits for a line."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *(args or ("-c", WAIT))], env=environment(**variables), **pipes) as child:
        try:
            assert child.stdout.readline() == "\n"
            yield child
        finally:
            child.kill()


def record_of(pid):
    return next((record for record in records.running() if record["pid"] == pid), None)


def recorded(key):
    return {patch["group"] for patch in record_of(os.getpid())["status"]["patches"] if patch[key]}


def test_doctor_shows_a_running_trainer(cli, tmp_path):
    script = tmp_path / "train.py"
    script.write_text("print(flush=True); input()")
    with trainer("-m", "moepatch", "run", "--backend=reference", script, "--token=secret", RANK=3) as child:
        text, data = cli("doctor", "--pid", child.pid), cli("doctor", "--pid", child.pid, "--json")
    assert (text.code, data.code) == (0, 0)
    assert text.out.startswith(f"process {child.pid}, rank 3: {script}\n")
    assert "backend reference" in text.out
    assert "secret" not in text.out + data.out
    # Without torch_npu, the compat group is skipped at once, and `quantized` is off.
    patches = [patch for patch in data.json["patches"] if "bnb" not in patch["target"]]  # it may not be installed
    states = {(patch["group"] in ("compat", "quantized"), patch["state"]) for patch in patches}
    assert states == {(False, "pending"), (True, "skipped")}
    (record,) = data.json["processes"]
    assert (record["version"], record["pid"], record["rank"], record["script"]) == (1, child.pid, "3", str(script))


def test_a_trainers_problem_is_shown_with_its_remedy(cli):
    outdated = f"import sys; sys.modules['transformers'] = sys.modules[{MODULE!r}] = sys; sys.__version__ = '4.50'; "
    with trainer("-c", outdated + WAIT, PYTHONWARNINGS="ignore") as child:
        result = cli("doctor", "--pid", child.pid)
    assert result.code == 1
    assert "remedy   Upgrade transformers to 4.51 or newer." in result.out


def test_doctor_lists_a_jobs_ranks_on_one_row(without):
    with contextlib.ExitStack() as stack:
        script = Path(os.environ["TMPDIR"], "three_ranks.py")
        script.write_text(WAIT)
        pids = sorted(stack.enter_context(trainer(script, RANK=rank)).pid for rank in range(3))
        hidden = without("torch")  # the list does not depend on it, and this is much quicker
        text, data = (python("-m", "moepatch", "doctor", *flags, **hidden).stdout for flags in ([], ["--json"]))
    (row,) = [line for line in text.splitlines() if "three_ranks.py" in line]
    assert row.startswith(f"{pids[0]} and 2 more")
    assert set(pids) <= {record["pid"] for record in json.loads(data)["processes"]}


def test_a_process_without_moepatch_is_bad_input(cli):
    with trainer("-c", "print(flush=True); input()") as child:
        result = cli("doctor", "--pid", child.pid)
    assert result.code == 2
    assert f"no running process {child.pid}" in result.err


def test_the_record_follows_first_calls_and_fallbacks_only(folder):
    model = tiny_model()
    moepatch.apply(backend="reference")
    patches = record_of(os.getpid())["status"]["patches"]
    assert {p["group"] for p in patches if p["state"] == "active" and p["target"].startswith(MODULE)} == GROUPS
    assert recorded("calls") == set()
    gradients(model)
    assert (recorded("calls"), recorded("fallbacks")) == (GROUPS, set())

    (path,) = folder.iterdir()
    path.unlink()
    gradients(model)
    assert not path.exists(), "a step with no news wrote the record"

    with pytest.warns(moepatch.MoepatchWarning, match="float64"):
        model.model.norm.double()(model.model.norm.weight[None])
    assert recorded("fallbacks") == {"rms_norm"}
    moepatch.revert()
    assert not path.exists()


def test_the_record_is_private_and_goes_at_exit(folder):
    with trainer() as child:
        (path,) = folder.iterdir()
        assert [stat.S_IMODE(item.stat().st_mode) for item in (folder, path)] == [0o700, 0o600]
        child.communicate("\n")
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize("reaped", [True, False], ids=["dead", "zombie"])
def test_a_killed_trainers_record_is_ignored_and_deleted(folder, reaped):
    with trainer() as child:
        child.kill()
        os.waitid(os.P_PID, child.pid, os.WEXITED | (0 if reaped else os.WNOWAIT))
        assert len(list(folder.iterdir())) == 1
        assert record_of(child.pid) is None
        assert list(folder.iterdir()) == []


def test_a_reused_pid_does_not_revive_a_record(folder):
    with trainer() as child:
        (path,) = folder.iterdir()
        record = json.loads(path.read_text())
        path.write_text(json.dumps({**record, "started": str(int(record["started"]) - 1)}))
        assert record_of(child.pid) is None
        assert not path.exists()


def released_record(pid):
    """As the first release of format 1 wrote it. Its start time is the 22nd field of the process's `stat`, as text."""
    started = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
    versions = {"python": "3.11.7", "moepatch": "0.1.0", "torch": "2.11.0", "triton": None, "transformers": "5.17.0"}
    patch = {
        "group": "rope",
        "target": "a.b",
        "state": "active",
        "reason": None,
        "calls": {"triton": 1},
        "fallbacks": {},
    }
    environment = {**versions, "applied": True, "backend": "auto", "strict": False}
    status = {"version": 1, "environment": environment, "patches": [patch], "problems": []}
    return {"version": 1, "pid": pid, "started": started, "script": "old.py", "rank": "2", "status": status}


def test_a_live_trainers_record_from_an_older_release_is_read_whole_and_kept(folder, cli):
    folder.mkdir(0o700)
    with trainer("-c", "print(flush=True); input()") as child:
        record = released_record(child.pid)
        path = folder / f"{os.uname().nodename}-{os.stat('/proc/self/ns/pid').st_ino}-{child.pid}.json"
        path.write_text(json.dumps(record))
        assert record_of(child.pid) == record
        assert cli("doctor", "--pid", child.pid).out.startswith(f"process {child.pid}, rank 2: old.py\n")
        assert cli("doctor", "--pid", child.pid, "--json").json["processes"] == [record]
        assert json.loads(path.read_text()) == record
    assert record_of(child.pid) is None
    assert not path.exists()


def test_an_older_release_finds_the_start_time_that_it_expects():
    with trainer() as child:
        assert record_of(child.pid)["started"] == released_record(child.pid)["started"]


def test_corrupt_records_are_passed_over(folder, cli):
    with trainer() as child:
        (path,) = folder.iterdir()
        text = path.read_text()
        good = json.loads(text)
        changed = [
            {**good, "version": 2},
            {**good, "pid": "self"},
            {**good, "script": None},
            {**good, "status": {"patches": []}},
            {**good, "status": {**good["status"], "patches": [{"group": "rope"}]}},
        ]
        for content in [b"", text[:200].encode(), b"\xff\xfe\0", b"[]", *(json.dumps(c).encode() for c in changed)]:
            path.write_bytes(content)
            assert cli("doctor", "--pid", child.pid).code == 2, content[:80]
        (folder / "notes.json").write_text("{")
        path.write_text(text)
        assert cli("doctor", "--pid", child.pid).code == 0
        path.write_text("")
    records.running()
    assert [item.name for item in folder.iterdir()] == ["notes.json"]


def mutations(value):
    """`value` with one part, at any depth, of another type or missing."""
    yield from (None, 7, "x", [7], {"x": []})
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        rest = value.copy()
        del rest[key]
        yield rest
        for part in mutations(value[key]):
            changed = value.copy()
            changed[key] = part
            yield changed


def test_a_wrong_type_at_any_depth_is_one_line(folder, cli):
    with trainer() as child:
        (path,) = folder.iterdir()
        good = json.loads(path.read_text())
        ran = {"calls": {"triton": 1}, "fallbacks": {"why": 2}}
        layout = {"ranks": 2, "experts": 8, "first_expert": 0, "local_experts": 4, "width_slices": 1}
        good["status"].update(
            patches=[{**good["status"]["patches"][0], "state": "active", **ran}],
            unreached=[{"module": "a.0", "type": "A", "reason": "why"}],
            parallel=[{"module": "a.1", "dispatcher": "eager", **layout, **ran}],
        )

        def doctor(record):
            path.write_text(record if isinstance(record, str) else json.dumps(record))
            return cli("doctor", "--pid", child.pid)

        assert "8 experts on 2 ranks" in doctor(good).out
        for record in mutations(good):
            code, out, err = doctor(record)
            assert (out, err.count("\n")) == ("", 1) if code == 2 else out.startswith(f"process {child.pid}"), record
        wrong = [{**good, "status": {**good["status"], key: [7]}} for key in ("unreached", "parallel", "patches")]
        for record in [*wrong, "[" * 10**5, "{"]:
            assert doctor(record).err.startswith(f"moepatch: the runtime record of process {child.pid} is malformed: ")
        assert r"caf\udce9.py" in doctor({**good, "script": "caf\udce9.py"}).out


def test_another_hosts_record_is_left_alone(folder):
    with trainer() as child:
        (path,) = folder.iterdir()
        moved = path.rename(folder / f"elsewhere-1-{child.pid}.json")
        assert record_of(child.pid) is None
    records.running()
    assert moved.exists()


def test_a_forked_child_has_its_own_record_and_leaves_its_parents():
    code = """
import os, sys, moepatch
from moepatch.patching import records

def backend(pid):
    return [r["status"]["environment"]["backend"] for r in records.running() if r["pid"] == pid]

moepatch.apply()
for work in (lambda: None, moepatch.revert, lambda: moepatch.apply(backend="reference")):
    if not os.fork():
        work()
        print(backend(os.getpid()), end=" ")
        sys.exit()
    os.wait()
    print(backend(os.getpid()), flush=True)
"""
    assert succeed("-c", code).splitlines() == ["[] ['auto']", "[] ['auto']", "['reference'] ['auto']"]


@pytest.mark.parametrize("fault", ["missing root", "a file", "open to others", "a link"])
def test_an_unusable_folder_is_passed_over(folder, tmp_path, fault):
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir(0o700)
    if fault == "missing root":
        folder.parent.rmdir()
    elif fault == "a file":
        folder.touch()
    elif fault == "a link":
        folder.symlink_to(elsewhere)
    else:
        folder.mkdir()
        folder.chmod(0o777)
    moepatch.apply()
    assert [path.parent.parent.name for path in tmp_path.rglob("*.json")] == ["temporary"]
    assert record_of(os.getpid()) is not None


def test_training_goes_on_when_the_folder_breaks_under_it(folder):
    model = tiny_model()
    moepatch.apply(backend="reference", strict=True)
    folder.rename(folder.with_name("moved"))
    folder.touch()
    gradients(model)
    assert groups_run_on("reference") == GROUPS
    assert record_of(os.getpid()) is None


def test_a_full_disk_is_silent_and_leaves_no_litter(tmp_path):
    code = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)); import moepatch; moepatch.apply()"
    result = python("-B", "-W", "error", "-c", code)
    assert (result.returncode, result.stderr) == (0, "")
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
