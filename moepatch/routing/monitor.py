"""Count how many tokens each expert gets."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor, nn

from moepatch.routing import layers, ranks
from moepatch.routing.backlog import Backlog, Tallies
from moepatch.routing.handle import Handle
from moepatch.routing.report import Load, LoadReport
from moepatch.routing.steering import Outcome
from moepatch.routing.tools import Forward, Place, Tool
from moepatch.routing.towers import Tower

if TYPE_CHECKING:
    from moepatch.routing.ranks import Ranks


class LoadMonitor(Handle):
    """Counts on the device, with no host sync. Padding and recomputation are left out.

    A forward counts as training if the model is in training mode and gradients are on, and otherwise as evaluation.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._counters = {stack.name: _Counter(Tower.of(stack)) for stack in layers.find(model)}
        for counter in self._counters.values():
            self._attach(counter.tower, counter)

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
    needs_grad_mode = True

    def __init__(self, tower: Tower) -> None:
        self.tower = tower
        shape = len(tower.layers), tower.experts + 1, tower.top_k
        self._tallies = {training: Tallies(*shape) for training in (False, True)}
        """The last of a layer's rows holds its dropped slots. A column per choice spreads the atomic additions."""
        self._marks: dict[bool, Tensor] = {}
        self._ids, self._dropped = Backlog(self._count), Backlog(self._count_dropped)

    def note(self, forward: Forward, place: Place, outcome: Outcome) -> None:
        assert outcome.ids is not None
        self._ids.add(forward, place.slot, outcome.ids)
        if outcome.dropped is not None:
            self._dropped.add(forward, place.slot, outcome.dropped)

    def end(self, forward: Forward | None = None) -> None:
        self._ids.flush()
        self._dropped.flush()

    def _count(self, forward: Forward, first: int, ids: Tensor) -> None:
        tally, real = self._tallies[forward.learning][ids.device], forward.real(ids.shape[1], ids.device)
        counted = tally.new_ones(()) if real is None else real.long()[:, None]
        tally.narrow(0, first, len(ids)).scatter_add_(1, ids.long(), counted.expand(ids.shape))

    def _count_dropped(self, forward: Forward, first: int, dropped: Tensor) -> None:
        self._tallies[forward.learning][dropped.device].narrow(0, first, len(dropped))[:, -1].add_(dropped.sum(1))

    def read(self, training: bool, cumulative: bool) -> Tensor:
        """[layers, E + 1] on the CPU."""
        self.end()
        table = self._tallies[training].total().sum(2)
        if cumulative:
            return table
        mark, self._marks[training] = self._marks.get(training, 0), table
        return table - mark
