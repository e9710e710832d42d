"""One optimizer step of TRL's SFTTrainer with its defaults: gradient checkpointing, AdamW and its own chunked head.

usage: pip install trl; python -m benchmarks.sft [--tokens T] [--kinds full lora]

Without a GPU, `--model tiny --tokens 64` checks that the script works.
"""

from __future__ import annotations

import argparse
import itertools
import os
import statistics
import tempfile
import time
from typing import Any

os.environ["HF_HUB_OFFLINE"] = "1"  # TRL reports every trainer that is built

import datasets
import tokenizers
import torch
import transformers
import trl

from benchmarks.step import DEVICE, KINDS, build, calls, patched
from moepatch.measure.presets import PRESETS

WARM_UP, TIMED = 2, 5


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        torch.get_device_module(DEVICE.type).synchronize()
        self.ends.append(time.perf_counter())


def train(args: argparse.Namespace, kind: str, folder: str) -> tuple[float, float]:
    """Milliseconds per step, and the mean loss."""
    model, clock, length = build(args.model, args.layers, kind), Clock(), min(4096, args.tokens)
    batch, steps = args.tokens // length, WARM_UP + TIMED
    ids = torch.randint(2, PRESETS[args.model].vocabulary, (batch * steps, length))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<eos>": 1}, "<pad>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")
    settings = trl.SFTConfig(
        folder, per_device_train_batch_size=batch, max_length=length, max_steps=steps, use_cpu=DEVICE.type == "cpu",
        save_strategy="no", report_to="none", disable_tqdm=True,
    )  # fmt: skip
    trainer = trl.SFTTrainer(
        model, settings, train_dataset=datasets.Dataset.from_dict({"input_ids": ids.tolist()}), callbacks=[clock],
        processing_class=tokenizer,
    )  # fmt: skip
    trainer.remove_callback(transformers.PrinterCallback)
    loss = trainer.train().training_loss
    trainer.accelerator.free_memory()
    return 1e3 * statistics.median(b - a for a, b in itertools.pairwise(clock.ends[WARM_UP - 1 :])), loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=PRESETS, default="qwen3-30b-a3b")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--kinds", choices=KINDS, nargs="+", default=["full", "lora-fp32"])
    args = parser.parse_args()
    datasets.disable_progress_bars()
    stock = {}
    for kind, side in itertools.product(args.kinds, ("stock", "apply()")):
        with patched(side), tempfile.TemporaryDirectory() as folder:
            ms, loss = train(args, kind, folder)
            speedup = stock.setdefault(kind, ms) / ms
            print(f"{kind:9} {side:8} {ms:6.1f} ms {speedup:.2f}x  loss {loss:.4f}", *sorted(calls()), flush=True)


if __name__ == "__main__":
    main()
