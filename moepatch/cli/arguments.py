"""The argument types and the output that the commands share."""

from __future__ import annotations

import argparse
import json
import math
import os
import re
import sys
from typing import Any

from moepatch.errors import OptionError
from moepatch.patching.drawing import Section, draw
from moepatch.patching.options import word_of

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+")


def count(text: str) -> int:
    """A positive whole number; `16k` and `16,384` are 16384."""
    word = word_of(text)
    match = re.fullmatch(r"([1-9][\d_]*)(k?)", word.replace(",", "") if _THOUSANDS.fullmatch(word) else word)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(match[1].replace("_", "")) * (1024 if match[2] else 1)


def counts(text: str) -> list[int]:
    words = word_of(text).strip("[]").split()
    if any(_THOUSANDS.fullmatch(word.strip(",")) for word in words):
        raise argparse.ArgumentTypeError(f"a comma in {text!r} could join digits or part numbers; use spaces between")
    return [count(part) for part in re.findall(r"[^,;\s]+", " ".join(words)) or [text]]


def dtype(text: str) -> str:
    name = word_of(text).removeprefix("torch.")
    name = _DTYPES.get(name, name)
    if name not in _DTYPES.values():
        raise argparse.ArgumentTypeError(f"{text!r} is not bf16, fp16 or fp32")
    return name


def add_quantize(parser: argparse.ArgumentParser) -> None:
    formats = "nf4", "fp8", "mxfp4", "int4", "nvfp4", "none"
    parser.add_argument("--quantize", type=word_of, choices=formats, help="pack the experts (default: as the model's)")


def require_at_most(args: argparse.Namespace, **limits: int) -> None:
    """Each limit is for the flag of its name, which holds a number, a list of them or nothing."""
    for flag, limit in limits.items():
        given = getattr(args, flag)
        for value in given if isinstance(given, list) else [given or 0]:
            if value > limit:
                raise OptionError(f"--{flag} is {value:,}, and the limit is {limit:,}")


def progress(message: str) -> None:
    """To stderr, so that stdout can be JSON."""
    print(message, file=sys.stderr, flush=True)


def show(report: list[Section] | dict[str, Any]) -> None:
    """Print sections, or data as JSON. A reader that stops early, such as `head`, is no error."""
    text = as_json(report) if isinstance(report, dict) else draw(report, sys.stdout if sys.stdout.isatty() else None)
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)  # the locale may lack a letter
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # python flushes again as it exits


def as_json(report: dict[str, Any]) -> str:
    return json.dumps(_finite(report), indent=2)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
