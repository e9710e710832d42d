"""The last line of `bench`: whether this card gains from moepatch, and what to turn off if it does not."""

from __future__ import annotations

from typing import Any

Result = dict[str, Any]


def verdict(results: list[Result], device: str) -> str:
    """`results` are those of `bench`'s JSON, in which a side that ran out of memory is `None`."""
    if device == "cpu":
        return "These are a CPU's figures, which say nothing about the kernels."
    losses = [result for result in results if result["stock"] and (result["speedup"] or 0) <= 1]
    if losses:
        cases = ", ".join(f"the {loss['what']} at {loss['tokens']} tokens ({_figure(loss)})" for loss in losses)
        # The layer times the experts alone. Where they win or were not timed, the loss cannot be put down to them.
        slow_layers = {loss["tokens"] for loss in losses if loss["what"] == "layer"}
        group = "experts" if {loss["tokens"] for loss in losses} == slow_layers else "all"
        return (
            f"On {device}, moepatch is not faster than stock for {cases}. For such sizes, set MOEPATCH_DISABLE={group}."
        )
    speedups = sorted(result["speedup"] for result in results if result["speedup"])
    if not speedups:
        return f"On {device}, no size fitted in memory on both sides, so no speeds can be compared."
    span = " to ".join(dict.fromkeys(f"{speedup:.2f}x" for speedup in (speedups[0], speedups[-1])))
    return f"On {device}, moepatch is faster than stock at every size that was compared: {span}."


def _figure(result: Result) -> str:
    return f"{result['speedup']:.2f}x" if result["speedup"] else "out of memory"
