"""Run a model on your text, and draw how many tokens each expert gets."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import inspect
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import moepatch
from moepatch.cli import arguments, corpus, tokens
from moepatch.cli.arguments import progress, show
from moepatch.cli.bar import progress_bar
from moepatch.measure import devices, machine
from moepatch.measure.failures import blamed
from moepatch.measure.sources import locate
from moepatch.patching.drawing import Section, Table
from moepatch.patching.options import word_of

if TYPE_CHECKING:
    import torch

    from moepatch.routing import Load, LoadReport

TO_SAVE_MEMORY = "try a shorter --length, fewer --tokens, a 16-bit --dtype or a smaller model"
_FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub name or folder")
    parser.add_argument("--text", required=True, metavar="FILE", help="text or a data set, or - for standard input")
    parser.add_argument("--format", type=word_of, choices=corpus.FORMATS, help="default: by FILE's ending, else text")
    parser.add_argument("--column", help="of a data set (default: text, else messages)")
    parser.add_argument("-o", "--output", default="heat.png", help="a .png, .svg, .pdf or .jpg (default: heat.png)")
    parser.add_argument("--tokens", type=arguments.count, default=16384, help="read at most this many (default: 16k)")
    parser.add_argument("--length", type=arguments.count, default=1024, help="tokens per sequence (default: 1024)")
    parser.add_argument("--encoding", help="of the text (default: UTF-8, or what its byte-order mark says)")
    parser.add_argument("--dtype", type=arguments.dtype, help="bf16, fp16 or fp32 (default: bf16; on a CPU, fp32)")
    parser.add_argument("--json", action="store_true", help="print the counts and statistics as JSON")


def main(args: argparse.Namespace) -> int:
    arguments.require_at_most(args, tokens=2**30, length=2**30)
    output, source = _output_path(args.output), locate(args.model)
    kind = args.format or corpus.format_of(args.text)
    pieces = corpus.read(args.text, kind, args.column, args.encoding)
    if importlib.util.find_spec("matplotlib") is None:
        raise moepatch.OptionError("the heatmap needs matplotlib: pip install 'moepatch[plots]'")
    progress(f"Reading {'standard input' if args.text == '-' else args.text} as {kind.replace('text', 'plain text')}")
    report = _profile(source, pieces, args)
    try:
        report.heatmap(os.path.basename(os.path.abspath(source))).savefig(output, dpi="figure")
    except OSError as error:
        raise moepatch.OptionError(f"cannot write {output!r}: {error.strerror}") from error
    show({**report.to_dict(), "model": source} if args.json else _sections(report))
    progress(f"Wrote {output}")
    return 0


def _output_path(name: str) -> str:
    path = os.path.expanduser(name)
    folder = os.path.dirname(path) or os.curdir
    if os.path.isdir(path) or not path.lower().endswith(_FORMATS):
        raise moepatch.OptionError(f"the output {name!r} must be a file whose name ends in {', '.join(_FORMATS)}")
    if not os.path.isdir(folder) or not os.access(folder, os.W_OK):
        raise moepatch.OptionError(f"cannot write {name!r}: there is no writable folder {folder!r}")
    return path


def _profile(source: str, pieces: Iterator[corpus.Piece], args: argparse.Namespace) -> LoadReport:
    device = devices.choose("auto")
    import torch

    from moepatch.measure import models
    from moepatch.routing import LoadMonitor, layers

    dtype = getattr(torch, args.dtype or ("float32" if device.type == "cpu" else "bfloat16"))
    config = models.read_config(source)
    skeleton = models.skeleton(config, dtype)  # before any weights are downloaded
    stacks = [stack for stack in layers.find(skeleton) if _reads_text(stack.path[-1])]
    if not stacks:
        raise moepatch.OptionError(f"{args.model} has no MoE layers that read text, so there is nothing to draw")
    if device.type == "cpu":
        needed = sum(parameter.numel() for parameter in skeleton.parameters()) * dtype.itemsize
        machine.require_memory(needed, "cpu", "try a 16-bit --dtype or a smaller model")
    sequences = _sequences(source, config.get_text_config(), pieces, args)
    progress(f"Running {sequences.total:,} tokens through {args.model} on {devices.name_of(device)}")
    # The decoder alone runs, for the logits would take most of the memory. So a checkpoint needs no head.
    name = next(name for name, module in skeleton.named_modules() if module is stacks[0].path[-1])
    model = _load(source, config, dtype, device, name)
    for layer in (layer for stack in layers.find(model) for layer in stack.layers):
        layer.router.register_forward_hook(functools.partial(_require_finite, layer.number, dtype))
    with (
        progress_bar("tokens", sequences.total) as advance,
        LoadMonitor(model) as monitor,
        torch.inference_mode(),
        machine.within_free_memory(device.type),
    ):
        for sequence in sequences:
            ids = torch.tensor([sequence], device=model.device)
            with blamed(f"transformers cannot run {args.model}"):
                model.get_submodule(name)(input_ids=ids, use_cache=False)
            advance(len(sequence))
    return monitor.read(evaluation=True, local=True)


def _reads_text(tower: Any) -> bool:
    """A vision tower may have experts too."""
    return "input_ids" in inspect.signature(type(tower).forward).parameters


def _sequences(source: str, config: Any, pieces: Iterator[corpus.Piece], args: argparse.Namespace) -> tokens.Sequences:
    tokenizer = tokens.load_tokenizer(source)
    ids, more = tokens.first_tokens(tokenizer, pieces, args.tokens)
    if more:
        progress(f"Reading the first {args.tokens:,} tokens only; --tokens sets how many")
    start = tokens.start_of(tokenizer)
    highest = max([max(ids), *start])
    if highest >= config.vocab_size:  # on a GPU this would be a device-side assert
        raise moepatch.OptionError(
            f"the tokenizer of {source!r} gives the id {highest}, and the model has {config.vocab_size} tokens; "
            "is it another model's?"
        )
    length = min(args.length, getattr(config, "max_position_embeddings", None) or args.length)
    return tokens.Sequences(start, ids, max(length - len(start), 1))


def _load(source: str, config: Any, dtype: torch.dtype, device: torch.device, part: str) -> Any:
    """With accelerate, a model that is too large for one card is spread over all of them and the host."""
    from moepatch.measure import models

    spread = {"device_map": "auto"} if device.type != "cpu" and importlib.util.find_spec("accelerate") else {}
    model = models.load(source, config, dtype, part=part, **spread)
    return (model if spread else model.to(device)).eval()


def _require_finite(number: int, dtype: torch.dtype, router: Any, inputs: tuple[Any, ...], output: Any) -> None:
    """The top-k of NaN is the same few experts for every token, which would look like a collapsed router."""
    import torch

    from moepatch.measure.weights import overflow_hint

    values = (*inputs, *(output if isinstance(output, tuple) else (output,)))
    if not all(value.isfinite().all() for value in values if isinstance(value, torch.Tensor)):
        raise moepatch.OptionError(
            f"the router of layer {number} gets or gives NaN or infinity, so its choices mean nothing"
            + overflow_hint(dtype)
        )


def _sections(report: LoadReport) -> list[Section]:
    return [section for load in report.values() if load.counts.any() for section in _tower(load)]


def _tower(load: Load) -> list[Section]:
    rows = []
    statistics = (load.peak_to_mean, load.entropy, load.dead_experts, load.counts.argmax(1))
    for layer, peak, entropy, dead, busiest in zip(load.layers, *(s.tolist() for s in statistics), strict=True):
        rows.append([str(layer), f"{peak:.2f}", f"{entropy:.3f}", str(dead), str(busiest)])
    heading = f"{int(load.tokens.min()):,} tokens, top-{load.top_k} of {load.counts.shape[1]} experts"
    return [[heading], Table(("layer", "peak/mean", "entropy", "dead", "busiest expert"), rows)]
