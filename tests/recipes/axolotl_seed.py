"""axolotl draws an adapter's first values before it sets the seed."""

import torch
from axolotl.integrations.base import BasePlugin


class Plugin(BasePlugin):
    def pre_lora_load(self, cfg, model):
        torch.manual_seed(cfg.seed)
