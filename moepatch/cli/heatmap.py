"""Run a model on your text, and draw how many tokens each expert gets."""

from __future__ import annotations

import argparse
import importlib.util
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import moepatch
from moepatch.cli import arguments
from moepatch.cli.arguments import progress, show
from moepatch.measure import devices
from moepatch.measure.sources import locate
from moepatch.patching.table import columns

if TYPE_CHECKING:
    from moepatch.routing import LoadReport

_FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
_CHARACTERS_PER_TOKEN = 32
"""More than any text has, so that no more of a huge file is tokenised than could be needed."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub name or folder")
    parser.add_argument("--text", required=True, metavar="FILE", help="plain text, or - for standard input")
    parser.add_argument("-o", "--output", default="heat.png", help="a .png, .svg, .pdf or .jpg (default: heat.png)")
    parser.add_argument("--tokens", type=arguments.count, default=16384, help="read at most this many (default: 16k)")
    parser.add_argument("--length", type=arguments.count, default=1024, help="tokens per sequence (default: 1024)")
    parser.add_argument("--encoding", help="of the text (default: UTF-8, or what its byte-order mark says)")
    parser.add_argument("--dtype", type=arguments.dtype, help="bf16, fp16 or fp32 (default: bf16; on a CPU, fp32)")
    parser.add_argument("--json", action="store_true", help="print the counts and statistics as JSON")


def main(args: argparse.Namespace) -> int:
    output, source = _output_path(args.output), locate(args.model)
    text = arguments.read_text(args.text, args.encoding, args.tokens * _CHARACTERS_PER_TOKEN)
    if importlib.util.find_spec("matplotlib") is None:
        raise moepatch.OptionError("the heatmap needs matplotlib: pip install 'moepatch[plots]'")
    report = _profile(source, text, args)
    try:
        report.heatmap(os.path.basename(os.path.abspath(source))).savefig(output, dpi="figure")
    except OSError as error:
        raise moepatch.OptionError(f"cannot write {output!r}: {error.strerror}") from error
    show({**report.to_dict(), "model": source} if args.json else _as_text(report))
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


def _profile(source: str, text: str, args: argparse.Namespace) -> LoadReport:
    device = devices.choose("auto")
    import torch

    from moepatch.measure import models
    from moepatch.routing import LoadMonitor, layers

    dtype = getattr(torch, args.dtype or ("float32" if device.type == "cpu" else "bfloat16"))
    config = models.read_config(source)
    if not layers.find(models.skeleton(config, dtype)):  # before any weights are downloaded
        raise moepatch.OptionError(f"{args.model} has no MoE layers, so there is nothing to draw")
    length = min(args.length, getattr(config.get_text_config(), "max_position_embeddings", None) or args.length)
    sequences = list(_sequences(source, text, args.tokens, length))
    progress(f"Running {sum(map(len, sequences)):,} tokens through {args.model} on {devices.name_of(device)}")
    try:
        model = _load(source, config, dtype, device)
        stack = layers.find(model)[0]
        with LoadMonitor(model) as monitor, torch.inference_mode():
            for sequence in sequences:  # through the decoder alone: the logits would take most of the memory
                stack.path[-1](input_ids=torch.tensor([sequence], device=model.device), use_cache=False)
    except torch.OutOfMemoryError:
        raise moepatch.OptionError("the device ran out of memory; try a shorter --length") from None
    return monitor.read(evaluation=True, local=True)


def _sequences(source: str, text: str, limit: int, length: int) -> Iterator[list[int]]:
    import transformers

    from moepatch.measure.models import first_line

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    except Exception as error:  # the hub client and the tokenizers raise all kinds
        raise moepatch.OptionError(f"cannot load the tokenizer of {source!r}: {first_line(error)}") from error
    tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    if not tokens:
        raise moepatch.OptionError(f"the tokenizer of {source!r} makes no tokens of the text; are its files missing?")
    if len(tokens) > limit:
        progress(f"Reading the first {limit:,} tokens only; --tokens sets how many")
    # A model that was trained with a first token routes the rest differently without it.
    start = [tokenizer.bos_token_id] if tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id] else []
    stride, tokens = max(length - len(start), 1), tokens[:limit]
    for at in range(0, len(tokens), stride):
        yield start + tokens[at : at + stride]


def _load(source: str, config: Any, dtype: Any, device: Any) -> Any:
    """With accelerate, a model that is too large for one card is spread over all of them and the host."""
    from moepatch.measure import models

    spread = {"device_map": "auto"} if device.type != "cpu" and importlib.util.find_spec("accelerate") else {}
    model = models.load(source, config, dtype, **spread)
    return (model if spread else model.to(device)).eval()


def _as_text(report: LoadReport) -> str:
    load = next(iter(report.values()))
    rows = [["layer", "peak/mean", "entropy", "dead", "busiest expert"]]
    statistics = (load.peak_to_mean, load.entropy, load.dead_experts, load.counts.argmax(1))
    for layer, peak, entropy, dead, busiest in zip(load.layers, *(s.tolist() for s in statistics), strict=True):
        rows.append([str(layer), f"{peak:.2f}", f"{entropy:.3f}", str(dead), str(busiest)])
    heading = f"{int(load.tokens.max()):,} tokens, top-{load.top_k} of {load.counts.shape[1]} experts"
    return "\n".join([heading, "", *columns(rows)])
