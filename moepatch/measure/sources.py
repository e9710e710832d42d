"""Tell a model's folder from a hub name, without importing anything slow."""

from __future__ import annotations

import os
import re

from moepatch.errors import OptionError

_HUB_PAGE = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/([^/?#]+(?:/[^/?#]+)?).*")
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def locate(name: str) -> str:
    """What to pass to `from_pretrained`, given a hub name or page, a folder, or a file in a model's folder."""
    path = os.path.expanduser(name if os.path.exists(name) else name.strip().strip("'\""))
    if os.path.isfile(path):
        if not path.endswith(("config.json", ".safetensors", ".index.json", ".bin")):
            raise OptionError(f"{name!r} is a file; give the model's folder")
        path = os.path.dirname(path) or "."
    if os.path.isdir(path):
        if os.path.isfile(os.path.join(path, "config.json")):
            return path
        adapter = os.path.isfile(os.path.join(path, "adapter_config.json"))
        raise OptionError(f"{path!r} has no config.json" + ("; it is an adapter, so give its base model" * adapter))
    if page := _HUB_PAGE.fullmatch(path):
        return page[1]
    if not _HUB_NAME.fullmatch(path):
        raise OptionError(f"there is no folder {name!r}, and it is not a hub name such as Qwen/Qwen3-30B-A3B")
    return path
