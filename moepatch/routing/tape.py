"""Record the experts that a forward chooses, and force them on another."""

from __future__ import annotations

import warnings
import weakref
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from moepatch.errors import MoepatchError, MoepatchWarning, OptionError
from moepatch.routing import checkpoints
from moepatch.routing.backlog import Backlog, Tallies
from moepatch.routing.handle import Handle
from moepatch.routing.steering import Outcome
from moepatch.routing.tools import REPLAY, Forward, Place, Tool
from moepatch.routing.towers import Tower, only_tower

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

NO_RECORD = -1
_SIGNED = (torch.int16, torch.int32, torch.int64)


class _Columns:
    """Where a tower's layers lie along the ids' third dimension, which follows the order in which they run.

    A layer's blocks for text and images share a place, and a looped layer has one for each pass.
    """

    def __init__(self, parts: list[Tower]) -> None:
        every = [layer for part in parts for layer in part.layers]
        loop_start = min((layer.number for layer in every if layer.passes > 1), default=0)
        runs = sorted(
            ((layer, visit) for layer in every if not layer.modality for visit in range(layer.passes)),
            key=lambda run: (loop_start if run[0].passes > 1 else run[0].number, run[1], run[0].number),
        )
        self.numbers = [layer.number for layer, _ in runs]
        self.of = {(id(layer), visit): place for place, (layer, visit) in enumerate(runs)}
        """By the layer's identity, so that a recording that is kept does not keep its model in memory."""
        by_number = {number: place for place, number in enumerate(self.numbers)}
        self.of.update({(id(layer), 0): by_number[layer.number] for layer in every if layer.modality})
        self.experts = [layer.experts for layer, _ in runs]
        self.depth = len(runs) if any(layer.passes > 1 for layer in every) else parts[0].depth
        self.top_k = parts[0].top_k


_columns: weakref.WeakKeyDictionary[Tower, tuple[list[weakref.ref[Tower]], _Columns]] = weakref.WeakKeyDictionary()


def _columns_of(parts: list[Tower]) -> _Columns:
    """They are kept, since `record` and `replay` come with each micro-batch."""
    references, known = list(map(weakref.ref, parts)), _columns.get(parts[0])
    if known is None or known[0] != references:
        known = _columns[parts[0]] = references, _Columns(parts)
    return known[1]


class Recording(Handle):
    """What `record` returns."""

    def __init__(self, parts: list[Tower]) -> None:
        super().__init__()
        columns = _columns_of(parts)
        self._recorder, self._experts = _Recorder(columns), columns.experts
        for part in parts:
            self._attach(part, self._recorder)

    @property
    def ids(self) -> Tensor:
        """int16 [batch, seq, MoE layers, k], on the model's device."""
        return self._recorder.collect()


class Verdict(NamedTuple):
    """What the check of some ids has found, on their device."""

    wrong: Tensor
    """bool [..., MoE layers]"""
    ids: Tensor
    columns: _Columns

    def enforce(self) -> None:
        """Raise for the first wrong row. This waits for the device."""
        if not self.wrong.any():
            return
        *position, slot = where = tuple(self.wrong.nonzero()[0].tolist())
        row, experts = self.ids[where].tolist(), self.columns.experts[slot]
        what = "an expert twice" if 0 <= min(row) <= max(row) < experts else f"an expert outside 0 to {experts - 1}"
        raise OptionError(f"the ids at {position}, layer {self.columns.numbers[slot]}, name {what}: {row}")


class Replay(Handle):
    """What `replay` returns."""

    def __init__(
        self, parts: list[Tower], ids: Recording | Tensor | ArrayLike, verdicts: list[Verdict] | None = None
    ) -> None:
        """With `verdicts`, the check of the ids goes there for the caller to enforce, and wrong rows route freely."""
        super().__init__()
        if any(part.has(REPLAY) for part in parts):
            raise OptionError("the model is already replaying; end that replay first")
        columns = _columns_of(parts)
        self._player = _Player(columns, _accept(ids, columns, verdicts), _lengths(ids))
        for part in parts:
            self._attach(part, self._player)

    @property
    def mismatch(self) -> float:
        """The share of recorded (token, layer) pairs whose router would have chosen another set of experts.

        Padding and recomputations are left out, and without any such pair it is NaN. Reading it waits for the device.
        """
        return mismatch(self._player.totals())

    @property
    def mismatch_by_layer(self) -> Tensor:
        """The same share for each MoE layer, on the CPU."""
        differed, recorded = self._player.totals().unbind(1)
        return differed / recorded

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.remove()
        if kind is None and not self._player.tallies:
            message = "moepatch: nothing was replayed: the model did not run in the block, or was compiled before it"
            warnings.warn(message, MoepatchWarning, stacklevel=2)


def record(model: nn.Module) -> Recording:
    """Record the experts of one forward, or of one `generate()`: `with record(model) as recording: ...`"""
    return Recording(only_tower(model, "record"))


def replay(model: nn.Module, ids: Recording | Tensor | ArrayLike) -> Replay:
    """Force experts on the model's forwards: `with replay(model, ids): ...`. Backward may follow the block.

    The weights come from the live router, which gets its gradient.

    Args:
        ids: A `Recording`, or integers [batch, seq, layers, k] or packed [tokens, layers, k]. The layers are the MoE
            layers, or all decoder layers. A row of -1 routes freely, and so does a row of zeros if k > 1.

    Raises:
        OptionError: For ids or shapes that do not fit the model; at the forward, for those that do not fit the batch.
    """
    return Replay(only_tower(model, "replay"), ids)


def mismatch(totals: Tensor) -> float:
    """From rows of (differed, recorded). Where nothing was replayed, 0 would look like perfect agreement."""
    differed, recorded = totals.sum(0).double()
    return float(differed / recorded)


class _Recorder(Tool):
    needs_one_visit = True

    def __init__(self, columns: _Columns) -> None:
        self._columns = columns
        self._pieces: list[list[Tensor]] = [[] for _ in columns.numbers]
        """For each layer, [batch, seq, K] from each forward."""
        self._length = 0
        self._waiting = Backlog(self._keep_together)

    def begin(self, forward: Forward) -> None:
        self._waiting.flush()
        first = self._pieces[0]
        if not first or checkpoints.recomputing():
            return
        past = forward.cache.get_seq_length() if hasattr(forward.cache, "get_seq_length") else 0
        if forward.shape is not None and (forward.shape[0], past) != (len(first[0]), self._length):
            raise OptionError(
                "a recording holds one batch, and this forward does not continue the last through its cache; "
                "use a record() block for each"
            )

    def note(self, forward: Forward, place: Place, outcome: Outcome) -> None:
        assert outcome.ids is not None
        layer, column = place.layer, self._columns.of[id(place.layer), place.visit]
        if forward.shape is not None and forward.rows is None:  # with a shape, it is sure to reach `end`
            self._waiting.add(forward, column, outcome.ids)
            return
        self._waiting.flush()
        ids = outcome.ids.to(torch.int16)
        if layer.modality and forward.rows is not None:  # the block for text has run, and left these rows open
            self._pieces[column][-1].view(-1, layer.top_k)[forward.rows.to(ids.device)] = ids
            return
        if forward.rows is not None:
            rows = forward.rows.to(ids.device)
            ids = ids.new_full((len(rows), layer.top_k), NO_RECORD).masked_scatter_(rows[:, None], ids)
        self._keep_together(forward, column, ids[None])

    def end(self, forward: Forward) -> None:
        self._waiting.flush()

    def _keep_together(self, forward: Forward, first: int, ids: Tensor) -> None:
        """ids [layers, T, K], of the columns from `first` on."""
        shape, (count, tokens, top_k) = forward.shape, ids.shape
        batch = shape[0] if shape is not None and shape[0] * shape[1] == tokens else 1
        for column, piece in enumerate(ids.to(torch.int16).view(count, batch, -1, top_k).unbind(), first):
            self._pieces[column].append(piece)
        self._length += tokens // batch if first == 0 else 0

    def collect(self) -> Tensor:
        self._waiting.flush()
        if not all(self._pieces) or len({len(pieces) for pieces in self._pieces}) > 1:
            raise MoepatchError(
                "no whole forward has been recorded: the model did not run in the block, or was compiled before it"
            )
        device = self._pieces[0][0].device
        columns = [torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0] for pieces in self._pieces]
        return torch.stack([ids if ids.device == device else ids.to(device) for ids in columns], 2)


class _Player(Tool):
    stage = REPLAY
    needs_logits = True
    reweighs = True
    needs_one_visit = True

    def __init__(self, columns: _Columns, ids: Tensor, lengths: list[int] | None) -> None:
        self._ids, self._lengths, self._columns = ids, lengths, columns
        self._tallies = Tallies(len(columns.numbers), 2)
        """By column: how many rows differed, and how many had a record."""
        self._differs = Backlog(self._count)

    def begin(self, forward: Forward) -> None:
        given = tuple(self._ids.shape[:-2])
        if len(given) == 2 and forward.shape not in (None, given):
            raise OptionError(
                f"the ids are for a [batch, seq] of {list(given)}, but the input's is {list(forward.shape or ())}"
            )

    def ask(self, forward: Forward, place: Place, tokens: int, device: torch.device) -> dict[str, Any]:
        if self not in forward.notes:
            table = _by_layer(self._rows_for(forward, tokens, device))
            forward.notes[self] = table, table.unbind()
        given = forward.notes[self][1][self._columns.of[id(place.layer), place.visit]]
        return {"given": given if given.device == device else given.to(device)}

    def note(self, forward: Forward, place: Place, outcome: Outcome) -> None:
        assert outcome.differs is not None
        self._differs.add(forward, self._columns.of[id(place.layer), place.visit], outcome.differs)

    def end(self, forward: Forward) -> None:
        self._differs.flush()

    def _count(self, forward: Forward, first: int, differs: Tensor) -> None:
        (count, tokens), device = differs.shape, differs.device
        recorded = forward.notes[self][0].narrow(0, first, count)[:, :, 0].to(device) >= 0
        rows, real = torch.stack([differs, recorded], 1), forward.real(tokens, device)
        self._tallies[device].narrow(0, first, count).add_((rows if real is None else rows & real).sum(2))

    @property
    def tallies(self) -> dict[torch.device, Tensor]:
        """On each device, `totals` summed over its layers."""
        self._differs.flush()
        return {device: tally.sum(0) for device, tally in self._tallies.items()}

    def totals(self) -> Tensor:
        self._differs.flush()
        return self._tallies.total()

    def _rows_for(self, forward: Forward, tokens: int, device: torch.device) -> Tensor:
        """[T, layers, K], beside the tokens that the first layer routes."""
        ids = self._ids.flatten(0, -3).to(device, non_blocking=self._ids.is_cpu)
        if forward.rows is None:
            return self._lay_out(ids, forward, tokens, None if len(ids) == tokens else forward.real(tokens, device))
        real = None if forward.unpadded is None else forward.unpadded.to(device)
        return self._lay_out(ids, forward, len(forward.rows), real)[forward.rows.to(device)]

    def _lay_out(self, ids: Tensor, forward: Forward, tokens: int, real: Tensor | None) -> Tensor:
        """A row for each of the forward's `tokens`, padding included."""
        rows = forward.shape[0] if forward.shape else 1
        if len(ids) == tokens:
            self._check_lengths([tokens // rows] * rows)
            return ids
        if self._ids.ndim == 3 and real is not None and sum(kept := real.view(rows, -1).sum(1).tolist()) == len(ids):
            self._check_lengths(kept)
            return ids.new_full((tokens, *ids.shape[1:]), NO_RECORD).masked_scatter_(real[:, None, None], ids)
        without = "" if real is None else f" ({int(real.sum())} without padding)"
        raise OptionError(f"the ids are for {len(ids)} tokens, but the forward has {tokens}{without}")

    def _check_lengths(self, found: list[int]) -> None:
        """A row that packs several sequences does not show their lengths."""
        if self._lengths is not None and len(self._lengths) == len(found) and self._lengths != found:
            raise OptionError(f"the ids are for sequences of the lengths {self._lengths}, but the input's are {found}")


def _by_layer(ids: Tensor) -> Tensor:
    """[layers, T, K]. Each layer's ids start at a multiple of 16 bytes, so that one recording serves them all."""
    tokens, count, k = ids.shape
    return ids.new_empty(count, tokens + -tokens % 8, k)[:, :tokens].copy_(ids.transpose(0, 1))


def _lengths(given: Any) -> list[int] | None:
    return [len(row) for row in given.unbind()] if isinstance(given, Tensor) and given.is_nested else None


def _accept(given: Any, columns: _Columns, verdicts: list[Verdict] | None) -> Tensor:
    """int16 [..., MoE layers, K] of our own, with `NO_RECORD` in the rows that route freely."""
    if isinstance(given, Recording):
        ids = _with_layers(given.ids, columns)
        # A recording's values need no check, which would wait for the device.
        return ids if given._experts == columns.experts else _with_values(ids, columns, verdicts)
    try:
        if isinstance(given, Tensor):
            ids = given.contiguous().values() if given.is_nested and given.layout == torch.jagged else given
        else:
            ids = torch.tensor(given)
        integers = not (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool or ids.is_nested)
    except (TypeError, ValueError, RuntimeError) as error:
        raise OptionError(f"ids must be a Recording or an array of integers, not {type(given).__name__}") from error
    if not integers:
        raise OptionError(f"ids must be integers in a dense or jagged tensor, not {ids.dtype}")
    return _with_values(_with_layers(ids if ids.dtype in _SIGNED else ids.long(), columns), columns, verdicts)


def _with_layers(ids: Tensor, columns: _Columns) -> Tensor:
    count = len(columns.numbers)
    if ids.ndim not in (3, 4) or ids.shape[-2] not in (count, columns.depth) or ids.shape[-1] != columns.top_k:
        layers = count if count == columns.depth else f"{count} or {columns.depth}"
        raise OptionError(
            f"ids must be [batch, seq, layers, k] or [tokens, layers, k] with {layers} layers and k = {columns.top_k}, "
            f"not {list(ids.shape)}"
        )
    if ids.shape[-2] == count:
        return ids
    return torch.stack([ids[..., number, :] for number in columns.numbers], -2)


def _with_values(ids: Tensor, columns: _Columns, verdicts: list[Verdict] | None) -> Tensor:
    low, high = ids.amin(-1), ids.amax(-1)
    empty = (low == high) & ((low == NO_RECORD) | ((low == 0) & (columns.top_k > 1)))
    experts = torch.tensor(columns.experts, device="cpu").to(ids.device, non_blocking=True)
    outside = (low < 0) | (high >= experts)
    # With a row's k slots in a ring, any two are at most k // 2 apart. `turned` is the row turned by 1 to k // 2.
    turned = torch.cat([ids, ids[..., : columns.top_k // 2]], -1).unfold(-1, columns.top_k, 1)[..., 1:, :]
    repeats = (turned == ids[..., None, :]).flatten(-2).any(-1)
    unusable = outside | repeats  # as every empty row is
    verdict = Verdict(unusable & ~empty, ids, columns)
    if verdicts is None:
        verdict.enforce()
    else:
        verdicts.append(verdict)
    return ids.to(torch.int16).masked_fill(unusable[..., None], NO_RECORD)
