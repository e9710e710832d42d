"""Tables in a pipe and on a terminal."""

import os
import pty
import subprocess
import sys

import pytest

import moepatch
from moepatch.cli.arguments import show
from moepatch.patching.drawing import Table, draw
from tests.cli.terminal import read_to_end, shown_on_a_terminal, terminal
from tests.machine import environment, succeed

MARKUP = ["[bold]x[/bold]", "[/]", ":smile:", "[link=a]b", "a\\[b]\\", "{task}"]
LONG = Table(("name", "reason"), [("q" * 150, " ".join(["zz"] * 100)), ("b", "")])


def test_a_row_is_one_plain_line_whatever_the_variables_say(capfd, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TTY_COMPATIBLE": "1", "COLUMNS": "20", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    show([["title"], Table(("empty",), []), [], LONG])
    assert capfd.readouterr().out == f"title\n\n{'name':150}  reason\n{'  '.join(LONG.rows[0])}\nb\n"


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_a_terminal_gets_a_styled_table_that_fits_and_loses_nothing(encoding):
    screen = shown_on_a_terminal([LONG], columns=40, encoding=encoding)
    assert "\x1b[1mname" in screen.raw
    assert max(map(len, screen.text.splitlines())) <= 40
    assert (screen.text.count("q"), screen.text.count("zz")) == (150, 100)


def test_users_text_stays_text():
    sections = [MARKUP, Table(None, [(cell,) for cell in MARKUP])]
    assert draw(sections).split() == shown_on_a_terminal(sections).raw.split() == 2 * MARKUP


def test_control_characters_are_spelt_out():
    name, spelt = "a\nb\x1b[2J\tcaf\udce9", r"a\nb\x1b[2J\tcaf\udce9"
    assert draw([[name], Table(None, [(name, "next")])]) == f"{spelt}\n\n{spelt}  next"


def test_wide_letters_keep_the_columns_in_line():
    assert draw([Table(None, [("模型", "a"), ("name", "b")])]) == "模型  a\nname  b"


def test_a_status_is_plain_even_beside_a_terminal():
    status = moepatch.apply()
    with terminal("stdout", columns=30) as screen:
        print(status)
    assert screen.raw == f"{status}\n" == screen.text
    assert screen.raw.splitlines()[3].split() == ["state", "groups", "families"]


def test_a_command_finds_its_terminals_width(without):
    command = [sys.executable, "-m", "moepatch", "doctor"]
    variables = environment(**without("torch"), TERM="xterm", COLUMNS=None)  # quick, and with a problem to show
    reader, writer = pty.openpty()
    subprocess.run(["stty", "cols", "60", "rows", "40"], stdin=writer, check=True)
    with subprocess.Popen(command, env=variables, stdin=writer, stdout=writer):
        os.close(writer)
        shown = read_to_end(reader).decode()
    piped = subprocess.run(command, env=variables, capture_output=True, text=True).stdout
    (narrow,), (whole,) = (
        [line for line in text.splitlines() if line.startswith("problem")] for text in (shown, piped)
    )
    assert len(narrow) <= 60 < len(whole)
    assert "\x1b[1m" in shown and "\x1b" not in piped


@pytest.mark.parametrize("launcher", [(), ("-m", "moepatch", "run"), ("-m", "moepatch", "run", sys.executable)])
def test_a_training_process_does_not_import_rich(launcher, tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import sys, moepatch; moepatch.apply().to_dict(); print('rich' in sys.modules)")
    assert succeed(*launcher, script) == "False\n"
