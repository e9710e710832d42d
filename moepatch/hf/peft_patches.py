"""The `lora` group's patches of PEFT. `moepatch.hf.lora` does the work, once PEFT has been imported."""

from __future__ import annotations

from types import ModuleType

from moepatch.hf import lora
from moepatch.patching.gates import BackendInstalled, Installed, NeedsGroup, Refusal, Requires
from moepatch.patching.patch import Change, Patch, PatchSet
from moepatch.patching.site import Site


def _hand_factors_down(module: ModuleType, attribute: str, site: Site) -> Change | Refusal:
    from moepatch.hf.lora import known, stacked

    helpers = known.param_wrapper(module)
    return helpers if isinstance(helpers, Refusal) else stacked.replace_wrapper(module, helpers)


def _read_linears(module: ModuleType, attribute: str, site: Site) -> Change | Refusal:
    from moepatch.hf.v4 import listed_lora

    return listed_lora.why_unknown(module) or listed_lora.Permit(module)


def _fuse_dense(module: ModuleType, attribute: str, site: Site) -> Change | Refusal:
    from moepatch.hf.lora import dense, known

    name = attribute.partition(".")[0]
    helpers = known.linear(module, name)
    return helpers if isinstance(helpers, Refusal) else dense.replace_wrapper(module, name, helpers, site)


_BNB = (Installed("bitsandbytes", "bitsandbytes is not installed"),)
PATCHES = PatchSet(
    (Installed("peft", "PEFT is not installed"), NeedsGroup("experts"), BackendInstalled()),
    (
        Patch("lora", lora.MODULE, lora.STACKED, _hand_factors_down, (Requires("peft", ">=0.17"),)),
        Patch("lora", lora.MODULE, lora.DENSE, _fuse_dense, optional=True),
        Patch("lora", lora.BNB_MODULE, "Linear4bit.forward", _fuse_dense, _BNB, optional=True),
        Patch("lora", lora.BNB_MODULE, "Linear8bitLt.forward", _fuse_dense, _BNB, optional=True),
        Patch("lora", lora.MODULE, lora.LISTED, _read_linears, (Requires("transformers", "<5"),)),
    ),
)
