"""Count how many tokens each expert gets."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from moepatch.routing import layers, ranks
from moepatch.routing.layers import Layer, Routing
from moepatch.routing.report import Load, LoadReport
from moepatch.routing.tools import Forward, Tool
from moepatch.routing.towers import Handle, Tower, recompile

if TYPE_CHECKING:
    from moepatch.routing.ranks import Ranks


class LoadMonitor(Handle):
    """Counts on the device, with one launch per layer and no host sync. Padding and recomputation are left out.

    A forward counts as training if the model is in training mode and gradients are on, and otherwise as evaluation.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._counters = {stack.name: _Counter(Tower.of(stack)) for stack in layers.find(model)}
        for counter in self._counters.values():
            self._attach(counter.tower, counter)
        recompile(model)

    def read(
        self, group: Ranks = None, *, cumulative: bool = True, evaluation: bool = False, local: bool = False
    ) -> LoadReport:
        """The counts, summed over ranks: every rank of the group must call this. It waits for the device.

        Args:
            group: A process group or a device mesh. The default is all ranks.
            cumulative: Count from the start. Otherwise, from the last read that was not cumulative.
            evaluation: Read the evaluation counts instead of the training counts.
            local: Read this rank's counts alone, without communication.
        """
        ranks.check(group)
        loads = {}
        for name, counter in self._counters.items():
            table = counter.read(not evaluation, cumulative)
            table = table if local else ranks.total(table, group)
            numbers = tuple(layer.number for layer in counter.tower.layers)
            loads[name] = Load(numbers, counter.tower.top_k, table[:, :-1].clone(), table[:, -1].clone())
        return LoadReport(loads)


class _Counter(Tool):
    def __init__(self, tower: Tower) -> None:
        self.tower = tower
        self._tallies: dict[tuple[bool, int], Tensor] = {}
        """By (training, slot): [E + 1, K], on the layer's device. The last row holds the dropped slots."""
        self._marks: dict[bool, Tensor] = {}

    def route(self, forward: Forward, layer: Layer, slot: int, routing: Routing) -> Routing:
        ids, key = routing.ids, (forward.learning, slot)
        tally = self._tallies.get(key)
        if tally is None or tally.device != ids.device:
            with torch.inference_mode(False):  # it will be added to outside that mode too
                fresh = ids.new_zeros(layer.experts + 1, layer.top_k, dtype=torch.int64)
                tally = self._tallies[key] = fresh if tally is None else fresh.copy_(tally)
        forward.count(ids, tally)
        if forward.dropped is not None:
            tally[-1, 0].add_(forward.dropped.sum())
        return routing

    def read(self, training: bool, cumulative: bool) -> Tensor:
        """[layers, E + 1] on the CPU."""
        table = torch.zeros(len(self.tower.layers), self.tower.experts + 1, dtype=torch.int64, device="cpu")
        for (phase, slot), tally in self._tallies.items():
            if phase == training:
                table[slot] = tally.cpu().sum(1)
        if cumulative:
            return table
        mark, self._marks[training] = self._marks.get(training, 0), table
        return table - mark
