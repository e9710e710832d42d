"""In axolotl's config, `plugins: [moepatch.integrations.axolotl.Plugin]` turns moepatch on in every worker."""

from __future__ import annotations

from typing import Any

from axolotl.integrations.base import BasePlugin

from moepatch import api


class Plugin(BasePlugin):
    def register(self, cfg: dict[str, Any]) -> None:
        """This hook comes before axolotl patches PEFT, so PEFT's own code is still there to be recognised."""
        api.apply()
