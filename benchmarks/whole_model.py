"""All 48 layers of Qwen3-30B-A3B on one card: tokens per second, and the longest sequence that fits.

usage: PYTORCH_ALLOC_CONF=expandable_segments:True python -m benchmarks.whole_model

Random weights, LoRA with factors in bf16, gradient checkpointing and an AdamW step.
"""

from __future__ import annotations

import argparse
import gc
import time

import torch

from benchmarks.step import build, patched
from moepatch.measure.presets import PRESETS


class Job:
    def __init__(self, preset: str, layers: int) -> None:
        self.model, self.vocabulary = build(preset, layers, "lora"), PRESETS[preset].vocabulary
        self.model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        self.optimizer = torch.optim.AdamW([p for p in self.model.parameters() if p.requires_grad], 1e-5, fused=True)

    def step(self, batch: int, length: int) -> tuple[float, int] | None:
        """Seconds and peak bytes, or `None` if it does not fit."""
        ids = torch.randint(self.vocabulary, (batch, length), device="cuda")
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.synchronize()
        start = time.perf_counter()
        try:
            self.model(input_ids=ids, labels=ids).loss.backward()
            self.optimizer.step()
            torch.cuda.synchronize()
            return time.perf_counter() - start, torch.cuda.max_memory_allocated()
        except torch.OutOfMemoryError:
            return None
        finally:
            self.optimizer.zero_grad()

    def longest(self, guess: int) -> tuple[int, tuple[float, int] | None, int]:
        """A length that fits, its step, and the next length, which does not. Long steps are slow, hence the guess."""
        grain = 512 if guess < 16384 else 2048
        fits, fails, best, length, stride = 0, None, None, max(1, guess // grain), 1
        while fails != fits + 1:
            gc.collect()
            torch.cuda.empty_cache()
            if result := self.step(1, length * grain):
                fits, best = length, result
            else:
                fails = length
            if fails is None:
                length += stride
            else:
                length = (fits + fails) // 2 if fits else max(1, length - stride)
            stride *= 2
        return fits * grain, best, fails * grain


def describe(batch: int, length: int, result: tuple[float, int] | None) -> str:
    if result is None:
        return f"{batch} x {length}: out of memory"
    seconds, peak = result
    return f"{batch} x {length}: {seconds:.2f} s, {batch * length / seconds:.0f} tokens/s, peak {peak / 2**30:.1f} GiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=PRESETS, default="qwen3-30b-a3b")
    parser.add_argument("--layers", type=int, default=48)
    args = parser.parse_args()
    job = Job(args.model, args.layers)
    for side, batches in (("stock", (1, 2)), ("apply()", (1, 2)), ('enable="loss"', (1, 4, 8))):
        with patched(side):
            job.step(1, 4096)
            peaks = {}
            for batch in batches:
                runs = [job.step(batch, 4096) for _ in range(3 if batch < 8 else 2)]
                result = sorted(runs)[(len(runs) - 1) // 2] if all(runs) else None
                print(f"{side:14}", describe(batch, 4096, result), flush=True)
                peaks.update({batch * 4096: result[1]} if result else {})
            guess = max(peaks, default=4096)
            if len(peaks) > 1:
                (short, low), (long, high) = list(peaks.items())[-2:]
                room = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - high
                guess = long + room * (long - short) // max(1, high - low)
            length, result, beyond = job.longest(guess)
            print(f"{side:14} longest", describe(1, length, result), f"({beyond} does not fit)", flush=True)


if __name__ == "__main__":
    main()
