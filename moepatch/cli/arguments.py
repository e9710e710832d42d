"""Argument types that the commands share."""

from __future__ import annotations

import argparse
import re
import sys

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}


def count(text: str) -> int:
    """A positive whole number; `16k` is 16384."""
    match = re.fullmatch(r"(\d[\d_]*)(k?)", text.strip().lower())
    if not match or not int(match[1].replace("_", "")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(match[1].replace("_", "")) * (1024 if match[2] else 1)


def counts(text: str) -> list[int]:
    if re.fullmatch(r"\d{1,3},\d{3}", text.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} could be one number or two; drop the comma or make it a space")
    return [count(part) for part in re.split(r"[,\s]+", text.strip().strip(","))]


def dtype(text: str) -> str:
    name = text.strip().lower().removeprefix("torch.")
    name = _DTYPES.get(name, name)
    if name not in _DTYPES.values():
        raise argparse.ArgumentTypeError(f"{text!r} is not bf16, fp16 or fp32")
    return name


def word(text: str) -> str:
    return text.strip().lower()


def progress(message: str) -> None:
    """To stderr, so that stdout can be JSON."""
    print(message, file=sys.stderr, flush=True)
