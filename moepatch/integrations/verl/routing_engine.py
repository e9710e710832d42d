"""Record, replay and count around one micro-batch of verl's FSDP engine, in the layout that its model sees."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from verl.utils import tensordict_utils  # type: ignore[import-not-found]

from moepatch.errors import OptionError
from moepatch.integrations.verl.transfers import Download, engine_device, upload
from moepatch.routing import LoadMonitor, Recording, Replay, layers, ranks
from moepatch.routing.tape import NO_RECORD, Verdict, mismatch
from moepatch.routing.towers import Tower, only_tower

_KEY = "routed_experts"
_SOURCES = {
    "R2": "R2 records them in the actor's log-prob pass, which has not run on this batch (bypass mode, or SFT?)",
    "R3": "R3 takes them from the rollout; set actor_rollout_ref.rollout.enable_rollout_routing_replay=True",
}


class EngineRouting:
    def __init__(self, engine: Any, mode: str, count: bool) -> None:
        self.module, self._mode = engine.module, mode
        self._towers = only_tower(self.module, "replay") if mode else [*map(Tower.of, layers.find(self.module))]
        self._monitor = LoadMonitor(self.module) if count and not engine.engine_config.forward_only else None
        self._adapter = next((module for module in self.module.modules() if "_disable_adapters" in vars(module)), None)
        self._tallies: list[Tensor] = []
        """(differed, recorded) of each layer and micro-batch, left on the device until the batch ends."""
        self.metrics: dict[str, float] = {}
        """Of the last training batch, over all ranks."""
        self._rows_to_come = 0
        self._record: tuple[dict[str, Any], Download, Tensor] | None = None
        """The latest micro-batch's output, its record on the way to the CPU, and its offsets."""

    @contextmanager
    def outputs_unread_for(self, rows: int) -> Iterator[None]:
        """Until that many sequences have run, a record may join its output one micro-batch late."""
        self._rows_to_come = rows
        try:
            yield
        finally:
            self._rows_to_come, self._record = 0, None

    def step(self, engine: Any, batch: Any, sent: Any, forward_only: bool, run: Callable[[], Any]) -> Any:
        """`sent` is the batch as `run` has it, perhaps on the device already."""
        layout = _Layout(engine, batch)
        # With LoRA, the reference policy is the actor without its adapter. It must not overwrite the actor's record.
        reference = self._adapter is not None and self._adapter._disable_adapters
        mode = "" if reference or not _setting(batch, "enable_routing_replay", True) else self._mode
        recording = replaying = None
        with ExitStack() as stack:
            for tower in self._towers:
                stack.enter_context(tower.padding(layout.real()))
            if mode == "R2" and forward_only:
                recording = stack.enter_context(Recording(self._towers))
            elif mode:
                self._check_lengths(batch.get(_KEY, None), layout)
                ids, verdicts = layout.for_model(_packed(sent[_KEY], layout.device)), list[Verdict]()
                replaying = stack.enter_context(Replay(self._towers, ids, verdicts))
                is_wrong = Download(verdicts[0].wrong.any())
            loss, output = run()
        if replaying is not None and is_wrong.wait():  # before the backward, and before anyone has the output
            verdicts[0].enforce()
        self._rows_to_come -= len(batch)
        self._hand_over_record()
        if recording is not None:
            self._record = output["model_output"], Download(layout.for_verl(recording.ids)), layout.offsets
        if self._rows_to_come <= 0:
            self._hand_over_record()
        if replaying is not None and not forward_only:
            self._tallies += replaying._player.tallies.values()
        return loss, output

    def finish_batch(self) -> None:
        self.metrics = {} if self._monitor is None else self._monitor.read(cumulative=False).scalars()
        if self._mode:
            tallies, self._tallies = self._tallies or [torch.zeros(2, dtype=torch.int64)], []
            totals = ranks.total(torch.stack(tallies).sum(0, keepdim=True).cpu(), None)
            self.metrics["routing/replay_mismatch"] = mismatch(totals)

    def _hand_over_record(self) -> None:
        """Jagged, and on the CPU: a batch's records are as large as a layer's activations."""
        if self._record is not None:
            (output, ids, offsets), self._record = self._record, None
            output[_KEY] = torch.nested.nested_tensor_from_jagged(ids.wait(), offsets)

    def _check_lengths(self, given: Any, layout: _Layout) -> None:
        if not isinstance(given, Tensor):
            raise OptionError(f"router_replay is on, but the batch has no {_KEY}: {_SOURCES[self._mode]}")
        lengths = None
        if given.ndim == 4:
            lengths = _lengths_of(given) if given.is_nested else [given.shape[1]] * len(given)
        if lengths != layout.lengths:
            found = f"{given.ndim} dimensions" if lengths is None else f"the lengths {lengths}"
            raise OptionError(f"{_KEY} must be [batch, seq, layers, k] with the lengths {layout.lengths}, not {found}")


def _lengths_of(jagged: Any) -> list[int]:
    """It has `lengths` only if there are holes between its rows."""
    return (jagged.offsets().diff() if jagged.lengths() is None else jagged.lengths()).tolist()


def _packed(given: Tensor, device: torch.device) -> Tensor:
    """[tokens, layers, k], from [batch, seq, layers, k]."""
    ids = upload(given.contiguous().values() if given.is_nested else given.flatten(0, 1), device)
    ids = ids if ids.dtype.is_signed else ids.int()
    if ids.shape[-1] > 1:
        return ids
    # verl fills with zeros where it has no record, which `Replay` knows for k > 1. Here the whole position must be 0.
    return ids.masked_fill((ids == 0).flatten(1).all(1)[:, None, None], NO_RECORD)


class _Layout:
    """How `prepare_model_inputs` lays out a micro-batch: in padded rows, or packed, padded and cut for Ulysses."""

    def __init__(self, engine: Any, batch: Any) -> None:
        self._engine, self.device, self.offsets = engine, engine_device(), batch["input_ids"].offsets().cpu()
        self.lengths: list[int] = self.offsets.diff().tolist()
        self._packed = _setting(batch, "use_remove_padding", True)
        self._tokens = total = sum(self.lengths)
        if self._packed and hasattr(engine, "_get_packed_pad_size"):
            total += engine._get_packed_pad_size(total)
        self._parts = engine.ulysses_sequence_parallel_size if self._packed else 1
        self._size = -(-total // self._parts)
        self._start = self._size * torch.distributed.get_rank(engine.ulysses_parallel_group) if self._parts > 1 else 0
        self._padding = self._size * self._parts - self._tokens

    def real(self) -> Tensor | None:
        if not self._padding:
            return None
        return torch.arange(self._start, self._start + self._size, device=self.device) < self._tokens

    def for_model(self, ids: Tensor) -> Tensor:
        if not self._packed:
            return torch.nn.utils.rnn.pad_sequence([*ids.split(self.lengths)], True, NO_RECORD)
        if self._padding:
            ids = torch.cat([ids, ids.new_full((self._padding, *ids.shape[1:]), NO_RECORD)])
        return ids[self._start : self._start + self._size]

    def for_verl(self, ids: Tensor) -> Tensor:
        """[tokens, layers, k], of the whole micro-batch."""
        if not self._packed:
            ids = torch.cat([row[:length] for row, length in zip(ids, self.lengths, strict=True)])
        elif self._parts > 1:
            parts = [torch.empty_like(ids[0], dtype=torch.int32) for _ in range(self._parts)]  # NCCL has no int16
            torch.distributed.all_gather(parts, ids[0].int(), self._engine.ulysses_parallel_group)
            ids = torch.cat(parts).to(ids.dtype)
        else:
            ids = ids[0]
        return ids[: self._tokens]


def _setting(batch: Any, key: str, default: bool) -> bool:
    return bool(tensordict_utils.get_non_tensor_data(batch, key, default))
