"""Routers. `description.py` says how one is described; the other modules describe those that transformers has."""

from moepatch.hf.forwards import Forward
from moepatch.hf.forwards.routers import sigmoid, softmax
from moepatch.hf.forwards.routers.description import Router
from moepatch.hf.forwards.routers.softmax import gpt_oss

KNOWN: dict[Forward, str] = {**softmax.KNOWN, **sigmoid.KNOWN}

__all__ = ["KNOWN", "Router", "gpt_oss"]
