"""Measure time and memory, stock against patched, for one experts layer, a whole step or a LoRA job."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import moepatch
from moepatch.cli import arguments
from moepatch.cli.arguments import progress, show
from moepatch.cli.bar import progress_bar
from moepatch.cli.verdict import verdict
from moepatch.measure import devices, machine
from moepatch.measure.configs import MOST_EXPERTS, MOST_LAYERS
from moepatch.measure.failures import if_it_fits, out_of_memory
from moepatch.measure.presets import NAMES
from moepatch.measure.sources import locate
from moepatch.patching.drawing import Section, Table
from moepatch.patching.options import resolve, word_of

if TYPE_CHECKING:
    import torch

FORMAT_VERSION = 1
TO_SAVE_MEMORY = "try fewer --tokens or --layers, --only layer, or a smaller --model"
_STEP_LAYERS = 8
_TOKENS = {"layer": [1024, 4096, 16384, 32768], "step": [4096], "job": [1024, 4096, 16384]}
_CPU_TOKENS = [256]

# What is measured, on how many tokens, and a function that measures it on whichever side is in force.
_Case = tuple[str, int, Callable[[], Any]]


def configure(parser: argparse.ArgumentParser) -> None:
    presets = f"{', '.join(NAMES)} (default: the first; tiny on a CPU)"
    parser.add_argument("--model", type=_model, help=f"a model's folder, a hub name, or one of {presets}")
    parser.add_argument("--only", type=word_of, choices=("layer", "step", "job"), help="default: layer and step")
    tokens = "default: 1024 4096 16384 32768; a step takes 4096, and the job the first three"
    parser.add_argument("--tokens", type=arguments.counts, nargs="+", help=tokens)
    parser.add_argument("--layers", type=arguments.count, help="default: 8 in the step, and all in the job")
    parser.add_argument("--experts", type=arguments.count, help="at most this many in a layer (default: the model's)")
    parser.add_argument("--length", type=arguments.count, default=4096, help="of a sequence (default: 4096)")
    parser.add_argument("--skew", type=_skew, default=0.5, help="spread of the layer's routing bias (default: 0.5)")
    parser.add_argument("--uniform", action="store_true", help="give every expert the same number of tokens")
    parser.add_argument("--forward", action="store_true", help="time the forward alone, under no_grad")
    parser.add_argument("--dtype", type=arguments.dtype, default="bfloat16", help="bf16 (default), fp16 or fp32")
    arguments.add_quantize(parser)
    parser.add_argument("--repeats", type=arguments.count, default=20, help="runs per median (default: 20)")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def main(args: argparse.Namespace) -> int:
    options = resolve(None, None, None, None, None)
    backend = options.backend
    if options.killed or (args.only in (None, "layer") and options.why_off("experts")):
        raise moepatch.OptionError("MOEPATCH_DISABLE turns the experts patch off, so there is nothing to compare")
    args.tokens = args.tokens and [tokens for part in args.tokens for tokens in part]
    arguments.require_at_most(
        args, tokens=2**24, length=2**24, layers=MOST_LAYERS, experts=MOST_EXPERTS, repeats=100_000, skew=10**6
    )
    if args.only != "layer" and any(t > args.length and t % args.length for t in args.tokens or ()):
        raise moepatch.OptionError(f"a step's --tokens must be a multiple of --length ({args.length}), or below it")
    if args.only == "job" and args.forward:
        raise moepatch.OptionError("the job trains, so it takes no --forward; try --only step")
    if args.only != "job":
        args.layers = args.layers or _STEP_LAYERS
    device = devices.choose(backend)

    if backend == "triton" and (reason := machine.triton_problem(device.type)):
        raise moepatch.OptionError(reason)
    if device.type == "cpu":
        backend = "reference" if backend == "auto" else backend
        progress(
            f"There is no GPU or NPU to use: timing backend {backend} on the CPU, which says nothing about the kernels."
        )
    if args.model and args.model not in NAMES:
        args.model = locate(args.model)
    name = args.model or ("tiny" if device.type == "cpu" else "qwen3-30b-a3b")
    from moepatch.measure import models

    args.quantize = models.chosen_format(name, args.quantize)
    results: list[dict[str, Any]] = []
    parts = [args.only] if args.only else ["layer", "step"]
    sizes = {what: args.tokens or (_CPU_TOKENS if device.type == "cpu" else _TOKENS[what]) for what in parts}
    total = len(_SIDES) * sum(map(len, sizes.values()))
    try:
        with progress_bar("measurements", total, timing=True) as advance, machine.within_free_memory(device.type):
            for what, tokens, run in (_job if args.only == "job" else _layer_and_step)(args, name, device, sizes):
                sides = {}
                for side in _SIDES:
                    sides[side] = _measure(what, tokens, side, run, backend)
                    advance(1)
                stock, patched = sides["stock"], sides["patched"]
                speedup = stock["ms"] / patched["ms"] if stock and patched else None
                results.append({"what": what, "tokens": tokens, **sides, "speedup": speedup})
    except Exception as error:
        if not out_of_memory(error):
            raise
        progress(f"The next model or its input does not fit in memory; {TO_SAVE_MEMORY}.")
    versions = moepatch.status().to_dict()["environment"]
    environment = {key: versions[key] for key in ("python", "moepatch", "torch", "triton", "transformers")}
    if args.only == "job":
        environment["peft"] = sys.modules["peft"].__version__
    environment["backend"] = backend
    environment["device"] = devices.name_of(device)
    settings = {key: getattr(args, key) for key in _SETTINGS}
    report = {"version": FORMAT_VERSION, "environment": environment, "model": name, **settings, "results": results}
    show(report if args.json else _sections(report))
    return 0 if any(result["patched"] for result in results) else 1


_SIDES = ("stock", "patched")
_SETTINGS = ("dtype", "quantize", "layers", "experts", "length", "skew", "uniform", "forward", "repeats")


def _layer_and_step(
    args: argparse.Namespace, name: str, device: torch.device, sizes: dict[str, list[int]]
) -> Iterator[_Case]:
    import torch

    from moepatch.measure import models, packing, speed

    dtype, cpu = getattr(torch, args.dtype), device.type == "cpu"
    config = models.cut_config(name, 1 if args.only == "layer" else args.layers, args.experts)
    if cpu:
        meta = torch.device("meta")
        largest = speed.build_layer(config, dtype, meta) if args.only == "layer" else models.skeleton(config, dtype)
        _require_room(largest, dtype)
    torch.manual_seed(0)
    if "layer" in sizes:
        layer = speed.build_layer(config, dtype, device)
        if args.quantize:
            packing.pack_experts(layer, args.quantize, device)
        shape = speed.shape_of(layer, config)
        for tokens in sizes["layer"]:
            skew = None if args.uniform else args.skew
            workload = speed.layer_workload(layer, shape, tokens, skew, not args.forward)
            yield "layer", tokens, partial(speed.measure, workload, device, args.repeats)
        del layer
    if "step" in sizes:
        progress(f"building {args.layers} layers")
        model = models.build(config, dtype, device, args.quantize)
        models.fill_blanks(model)
        models.give_loss(model)
        for tokens in sizes["step"]:
            workload = speed.step_workload(model, tokens, args.length, not args.forward)
            yield "step", tokens, partial(speed.measure, workload, device, args.repeats)


def _job(args: argparse.Namespace, name: str, device: torch.device, sizes: dict[str, list[int]]) -> Iterator[_Case]:
    import torch

    from moepatch.measure import job, models

    job.require_peft()
    dtype, cpu = getattr(torch, args.dtype), device.type == "cpu"
    config = job.config_of(name, args.layers, args.experts)
    args.layers = config.get_text_config().num_hidden_layers
    if cpu:
        _require_room(models.skeleton(config, dtype), dtype)
    progress(f"building {args.layers} layers")
    training = job.Job(job.build(config, dtype, device, args.quantize))
    for tokens in sizes["job"]:
        yield "job", tokens, partial(training.measure, tokens, args.length, args.repeats)


def _require_room(skeleton: torch.nn.Module, dtype: torch.dtype) -> None:
    """Filling a CPU's memory with random weights would take minutes."""
    parameters = sum(parameter.numel() for parameter in skeleton.parameters())
    machine.require_memory(2 * parameters * dtype.itemsize, "cpu", "try fewer --layers, or a smaller --model")


def _measure(what: str, tokens: int, side: str, run: Callable[[], Any], backend: str) -> dict[str, Any] | None:
    """`None` if it runs out of memory. Strict mode makes sure that the patched figure is not stock's."""
    progress(f"{what}, {tokens} tokens, {side}")
    options: dict[str, Any] = {"disable": "all"} if side == "stock" else {"backend": backend}
    with moepatch.patched(strict=True, **options):
        result = if_it_fits(run)
        groups = {patch["group"] for patch in moepatch.status().to_dict()["patches"] if patch["calls"]}
    if result and side == "patched" and what == "layer" and "experts" not in groups:
        raise moepatch.OptionError("moepatch does not fuse this model's experts, so there is nothing to compare")
    if result and side == "patched" and not groups:
        raise moepatch.OptionError("no patch ran, so there is nothing to compare; is MOEPATCH_DISABLE set?")
    if what == "job":  # it takes minutes, and may be stopped before the report
        total = f", {result.total_mib / 1024:.1f} GiB" if result and result.total_mib else ""
        progress(f"  {result.ms:.1f} ms{total}" if result else "  out of memory")
    return result and result._asdict()


def _sections(report: dict[str, Any]) -> list[Section]:
    def pair(result: dict[str, Any], key: str, digits: int) -> list[str]:
        values = [result[side][key] if result[side] else "no memory" for side in _SIDES]
        return [f"{value:.{digits}f}" if isinstance(value, float) else value or "-" for value in values]

    environment = report["environment"]
    job, cpu = "peft" in environment, environment["device"] == "cpu"  # a CPU's memory is not measured
    if job:
        more = {"tokens_per_s": "tokens/s"} | ({} if cpu else {"total_mib": "peak MiB with the weights"})
    else:
        more = {} if cpu else {"saved_mib": "saved MiB", "peak_mib": "peak MiB"}
    header = ["", "tokens", "stock ms", "patched ms", "speedup", *more.values()]
    header[-1] += " (stock -> patched)" if more else ""
    rows = []
    for result in report["results"]:
        speedup = f"{result['speedup']:.2f}x" if result["speedup"] else "-"
        pairs = [" -> ".join(pair(result, key, 0)) for key in more]
        rows.append([result["what"], str(result["tokens"]), *pair(result, "ms", 2), speedup, *pairs])
    versions = ", ".join(
        f"{name} {environment[name]}" for name in ("torch", "triton", "transformers", "peft") if environment.get(name)
    )
    passes = "forward" if report["forward"] else "forward + backward"
    if job:
        passes = f"{report['layers']} layers with LoRA, checkpointing and AdamW"
    model = report["model"] + (f" with at most {report['experts']} experts" if report["experts"] else "")
    packed = f" and {report['quantize']} experts" if report["quantize"] else ""
    title = f"{model}, {report['dtype']}{packed}, {passes}, {environment['backend']} on {environment['device']}"
    return [[title, versions], Table(header, rows), [verdict(report["results"], environment["device"])]]


def _model(text: str) -> str:
    """A preset may be given in the hub's spelling, such as Qwen/Qwen3-30B-A3B-Instruct-2507, or by its beginning."""
    path = os.path.expanduser(text.strip().strip("'\""))
    if os.path.isfile(path) or os.path.isfile(os.path.join(path, "config.json")):
        return os.path.join(".", path) if path in NAMES else path
    name = word_of(text).replace("_", "-").rpartition("/")[2].removeprefix("nvidia-")
    if "/" in path:  # "small" and "tiny" begin the names of many other models
        matches = [preset for preset in NAMES if name.startswith(preset) and preset not in ("small", "tiny")]
        return matches[0] if matches and not os.path.isdir(os.path.dirname(path)) else text
    matches = [preset for preset in NAMES if name and (name.startswith(preset) or preset.startswith(name))]
    if len(matches) != 1:
        raise argparse.ArgumentTypeError(f"{text!r} does not name one preset; choose from {', '.join(NAMES)}")
    return matches[0]


def _skew(text: str) -> float:
    try:
        if 0 <= (skew := float(word_of(text))) < float("inf"):
            return skew
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 up")
