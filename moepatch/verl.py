"""Importing this module turns moepatch on for verl, configured by the `MOEPATCH_*` variables. See docs/verl.md."""

from moepatch.integrations.verl.hook import turn_on as _turn_on

__all__: list[str] = []

_turn_on()
