"""Log the load from a transformers `Trainer`."""

from __future__ import annotations

import importlib
import importlib.util
import os
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from transformers import TrainerCallback

from moepatch.errors import MoepatchWarning, OptionError
from moepatch.routing import ranks, sinks
from moepatch.routing.monitor import LoadMonitor

if TYPE_CHECKING:
    from moepatch.routing.ranks import Ranks

_LIBRARIES = ("wandb", "tensorboard")
_TRAINERS_STEP_KEY = "train/global_step"


class LoadCallback(TrainerCallback):
    """Logs the load since its last log, summed over ranks, from rank 0. Give it to the trainer of every rank.

    Args:
        every: Optimizer steps between logs. The last steps of a run, and each evaluation, are logged too.
        to: "wandb", "tensorboard" or "files", or a list of them. The default is those of the trainer's `report_to`,
            or else files.
        folder: For the files and TensorBoard's events. The default is `routing` in the trainer's `output_dir`.
        group: The process group or device mesh to sum over. The default is all ranks.
    """

    def __init__(
        self,
        every: int = 100,
        *,
        to: str | Sequence[str] | None = None,
        folder: str | os.PathLike[str] | None = None,
        group: Ranks = None,
    ) -> None:
        if not isinstance(every, int) or isinstance(every, bool) or every < 1:
            raise OptionError(f"every must be a whole number of steps, 1 or more, not {every!r}")
        if not isinstance(folder, str | os.PathLike | None):
            raise OptionError(f"folder must be a path, not {folder!r}")
        ranks.check(group)
        self._every, self._folder, self._group = every, folder, group
        self._to = None if to is None else _destinations(to)
        self._monitor: LoadMonitor | None = None
        self._writer: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        self._close()  # a run that failed, as auto_find_batch_size has them do, never came to its end
        if ranks.is_first() and self._names(args) != ["wandb"]:
            try:
                os.makedirs(self._path(args), exist_ok=True)
            except OSError as error:
                raise OptionError(f"cannot make the folder {self._path(args)!r}: {error.strerror}") from error
        self._monitor = LoadMonitor(model)
        if not self._monitor.read(local=True):
            message = f"moepatch: {type(model).__name__} has no MoE layers, so LoadCallback logs nothing"
            warnings.warn(message, MoepatchWarning, stacklevel=2)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step % self._every == 0:
            self._log(args, state, evaluation=False)
        if control.should_evaluate and self._monitor is not None:  # forget what training ran without gradients
            self._monitor.read(cumulative=False, evaluation=True, local=True)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._monitor is not None:
            self._monitor.read(cumulative=False, evaluation=True, local=True)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._log(args, state, evaluation=True)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._log(args, state, evaluation=False)
        self._close()

    def _log(self, args: Any, state: Any, *, evaluation: bool) -> None:
        if self._monitor is None:
            return
        report = self._monitor.read(self._group, cumulative=False, evaluation=evaluation)
        if ranks.is_first():
            targets = [sink for name in self._names(args) if (sink := self._sink(name, args)) is not None]
            prefix = "routing_eval" if evaluation else "routing"
            sinks.write(report, targets, state.global_step, prefix, step_key=_TRAINERS_STEP_KEY)

    def _names(self, args: Any) -> list[str]:
        return self._to or [name for name in _LIBRARIES if name in (args.report_to or ())] or ["files"]

    def _path(self, args: Any) -> str:
        return os.path.expanduser(self._folder or os.path.join(args.output_dir, "routing"))

    def _sink(self, name: str, args: Any) -> Any:
        if name == "files":
            return os.path.join(os.curdir, self._path(args))
        if name == "tensorboard":
            from torch.utils.tensorboard import SummaryWriter

            self._writer = self._writer or SummaryWriter(self._path(args))
            return self._writer
        run = importlib.import_module("wandb").run
        if run is None:
            message = "moepatch: LoadCallback finds no Weights & Biases run; set report_to='wandb' or call wandb.init()"
            warnings.warn(message, MoepatchWarning, stacklevel=2)
        return run

    def _close(self) -> None:
        if self._monitor is not None:
            self._monitor.remove()
        if self._writer is not None:
            self._writer.close()
        self._monitor = self._writer = None


def _destinations(to: str | Sequence[str]) -> list[str]:
    given = to.split(",") if isinstance(to, str) else to if isinstance(to, Sequence) else [to]
    names = list(dict.fromkeys(str(name).strip().lower() for name in given))
    if not names or any(name not in (*_LIBRARIES, "files") for name in names):
        raise OptionError(f"to must name wandb, tensorboard or files, not {to!r}; a path goes in folder=")
    for name in names:
        if name != "files" and importlib.util.find_spec(name) is None:
            raise OptionError(f"logging to {name} needs it installed: pip install 'moepatch[{name}]'")
    return names
