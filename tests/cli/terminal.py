"""A real pseudo-terminal in place of stdout or stderr."""

import contextlib
import os
import pty
import re
import sys
import tty
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from moepatch.cli.arguments import show

_CODE = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")


class Screen:
    raw = ""
    """All that was written. It is set when the terminal closes."""

    @property
    def text(self):
        return _CODE.sub("", self.raw)

    @property
    def remains(self):
        """The lines that were not erased."""
        joined = re.sub(r"\n(?=[^\n]*\x1b\[1A)", "", self.raw)  # the cursor went back up
        lines = [_CODE.sub("", line.rpartition("\x1b[2K")[2]) for line in joined.split("\n")]
        return [line for line in lines if line]


def read_to_end(reader):
    chunks = []
    with open(reader, "rb", buffering=0) as file, contextlib.suppress(OSError):  # EIO, once the other end has closed
        while chunk := file.read(2**16):
            chunks.append(chunk)
    return b"".join(chunks)


@contextlib.contextmanager
def terminal(stream, columns=120, encoding="utf-8"):
    reader, writer = pty.openpty()
    tty.setraw(writer)
    screen, pool = Screen(), ThreadPoolExecutor(1)
    written = pool.submit(read_to_end, reader)
    # rich asks descriptors 0 to 2 for their size, and those are pytest's.
    variables = {"TERM": "xterm", "COLUMNS": str(columns)}
    try:
        with (
            open(writer, "w", encoding=encoding) as file,
            mock.patch.object(sys, stream, file),
            mock.patch.dict(os.environ, variables),
        ):
            yield screen
    finally:
        screen.raw = written.result().decode(encoding)
        pool.shutdown()


def shown_on_a_terminal(sections, **settings):
    with terminal("stdout", **settings) as screen:
        show(sections)
    return screen
