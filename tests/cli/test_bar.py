"""The progress bar. test_heatmap.py has the heatmap's."""

import re
import sys
import threading

import pytest

from moepatch.cli.arguments import progress
from moepatch.cli.bar import progress_bar
from moepatch.measure import speed
from tests.cli.terminal import terminal

BENCH = ("bench", "--model", "tiny", "--layers", 1, "--repeats", 1, "--tokens", 8, "--json")


def test_a_log_gets_the_lines_and_no_bar(capfd, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TTY_INTERACTIVE", "1")
    with progress_bar("steps", 2) as advance:
        progress("a line")
        advance(2)
    assert capfd.readouterr() == ("", "a line\n")


def test_lines_pass_above_the_bar_as_they_are(capfd):
    line = "[bold]a[/] :smile: " + "word " * 20 + "end"
    with terminal("stderr", columns=40) as screen, progress_bar("steps", 2) as advance:
        progress(line)
        print("a result")
        advance(2)
    assert "2/2 steps" in screen.text and screen.remains == [line]
    assert capfd.readouterr().out == "a result\n"


def test_an_interrupt_leaves_the_terminal_as_it_was():
    with terminal("stderr") as screen:
        stderr, threads = sys.stderr, set(threading.enumerate())
        with pytest.raises(KeyboardInterrupt), progress_bar("steps", 2):
            (clock,) = set(threading.enumerate()) - threads
            progress("working")
            raise KeyboardInterrupt
        clock.join(10)
        assert sys.stderr is stderr and not clock.is_alive()
    assert screen.remains == ["working"]
    before = screen.raw.partition("working")[0]
    assert before.rindex("\x1b[?25h") > before.rindex("\x1b[?25l")  # the cursor shows even if the command is killed


def test_bench_draws_between_measurements_and_has_no_thread(cli, monkeypatch):
    measure, threads = speed.measure, set()

    def watched(*args):
        threads.update(type(thread).__module__ for thread in threading.enumerate())
        print("<", file=sys.stderr)
        result = measure(*args)
        print(">", file=sys.stderr)
        return result

    monkeypatch.setattr(speed, "measure", watched)
    with terminal("stderr") as screen:
        result = cli(*BENCH)
    assert (result.code, len(result.json["results"])) == (0, 2)
    assert "threading" in threads and "rich.live" not in threads
    # A line is followed by the bar, so one bar between two lines means that nothing else was drawn.
    during = re.findall(r"<\n([^>]*)>", screen.text)
    assert [re.findall(r"(\d)/4 measurements", text) for text in during] == [["0"], ["1"], ["2"], ["3"]]
    assert "4/4" in screen.text and screen.remains[-3:] == ["step, 8 tokens, patched", "<", ">"]


def test_verify_counts_its_steps(cli):
    with terminal("stderr") as screen:
        result = cli("verify", "--backend", "reference", "--layers", 1, "--steps", 2, "--tokens", 8, "--dtype", "fp32")
    assert result.code == 0 and "\x1b" not in result.out
    assert "2/2 steps" in screen.text and screen.remains[-1].startswith("step 2 of 2: loss")
