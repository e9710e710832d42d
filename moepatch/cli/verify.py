"""Train a few steps patched and unpatched, and compare the loss and every gradient."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import math
import os
import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import moepatch
from moepatch.cli import arguments
from moepatch.cli.arguments import progress, show
from moepatch.cli.bar import progress_bar
from moepatch.measure import devices, machine
from moepatch.measure.configs import MOST_EXPERTS, MOST_LAYERS
from moepatch.measure.failures import blamed
from moepatch.measure.presets import NAMES, PRESETS
from moepatch.measure.sources import locate
from moepatch.patching.drawing import Section, Table
from moepatch.patching.options import resolve, word_of
from moepatch.patching.table import sections

if TYPE_CHECKING:
    import torch

    from moepatch.measure.parity import Check, Step

FORMAT_VERSION = 1
TO_SAVE_MEMORY = "try fewer --tokens or --layers"
_TO_FIT = "--layers N builds only a few layers, from the model's config, and --experts N makes them smaller"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help="a hub name, a folder or a preset (default: a small Qwen3-MoE)"
    )
    parser.add_argument("--layers", type=arguments.count, help="build this many layers from MODEL's config, unloaded")
    parser.add_argument("--experts", type=arguments.count, help="with --layers: at most this many in a layer")
    parser.add_argument("--steps", type=arguments.count, help="default: 3, or 1 for MODEL in the interpreter")
    parser.add_argument("--tokens", type=arguments.count, help="per step (default: 1024; on a CPU, 37 or 128)")
    parser.add_argument("--dtype", type=arguments.dtype, help="bf16, fp16 or fp32 (default: bf16; on a CPU, fp32)")
    arguments.add_quantize(parser)
    parser.add_argument("--backend", help="triton, npu or reference (default: npu on an NPU, else triton)")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def main(args: argparse.Namespace) -> int:
    arguments.require_at_most(args, tokens=2**20, layers=MOST_LAYERS, experts=MOST_EXPERTS, steps=100_000)
    if args.tokens == 1:
        raise moepatch.OptionError("--tokens must be at least 2, for there to be a next token to predict")
    backend = resolve(None, None, None, args.backend, None).backend
    has_triton = importlib.util.find_spec("triton") is not None
    if backend == "triton" and not has_triton:
        raise moepatch.OptionError("Triton is not installed; --backend reference checks the patches without any kernel")
    if args.model is not None and word_of(args.model) in NAMES and not os.path.exists(args.model):
        args.model, args.layers = word_of(args.model), args.layers or 2
    elif args.model is not None:
        args.model = locate(args.model)
        args.model = os.path.join(".", args.model) if args.model in NAMES else args.model  # a folder, not the preset
    if args.experts and not (args.model and args.layers):
        raise moepatch.OptionError("--experts needs MODEL and --layers, since it makes the weights random")
    device = devices.choose(backend)
    import torch

    cpu = device.type == "cpu"
    if backend == "auto":
        backend = "npu" if device.type == "npu" else "triton" if has_triton or not cpu else "reference"
    interpreted = backend == "triton" and cpu
    dtype = args.dtype or ("float32" if cpu else "bfloat16")
    if interpreted:
        if dtype == "bfloat16":
            raise moepatch.OptionError("Triton's interpreter computes bf16 wrongly; use fp16 or fp32")
        os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
    from moepatch.measure import models

    torch.backends.cuda.matmul.allow_tf32 = False
    packed_as = models.chosen_format(args.model, args.quantize)
    setting: dict[str, Any] = {
        "model": args.model,
        "layers": args.layers,
        "experts": args.experts,
        "dtype": dtype,
        "quantize": packed_as,
        "tokens": args.tokens or (1024 if not cpu else 37 if dtype == "float32" else 128),
        "backend": backend,
        "device": devices.name_of(device),
        "interpreted": interpreted,
    }
    progress(f"Verifying {_describe(setting)}")
    torch.manual_seed(0)
    model = _model(args, getattr(torch, dtype), device, packed_as)
    if interpreted and sum(parameter.numel() for parameter in model.parameters()) > 10**8:
        progress("The interpreter takes minutes per billion parameters. --backend reference skips the kernels.")
    steps = args.steps or (1 if interpreted and args.model else 3)
    with machine.within_free_memory(device.type):
        if args.model is not None:
            _try_stock(model)
        outcome = _train(model, steps, setting["tokens"], backend, _groups_to_name(model, backend))
    report = {"version": FORMAT_VERSION, **setting, **outcome}
    show(report if args.json else _sections(report))
    return 0 if report["passed"] else 1


def _describe(setting: dict[str, Any]) -> str:
    what = setting["model"] or "a small Qwen3-MoE"
    experts = f" of at most {setting['experts']} experts" if setting["experts"] else ""
    what += f" ({setting['layers']} layers{experts}, random weights)" if setting["layers"] else ""
    if setting["backend"] == "reference":
        how = f"the reference backend (plain PyTorch, no kernels) on {setting['device']}"
    elif setting["backend"] == "npu":
        how = f"torch_npu's operators on {setting['device']}"
    else:
        how = "the kernels " + ("in Triton's interpreter" if setting["interpreted"] else f"on {setting['device']}")
    packed = f" and {setting['quantize']} experts" if setting["quantize"] else ""
    return f"{what} in {setting['dtype']}{packed}, with {how}"


def _model(
    args: argparse.Namespace, dtype: torch.dtype, device: torch.device, packed_as: str | None
) -> torch.nn.Module:
    from moepatch.measure import models

    if args.model is None:
        # The first layer is dense, so that the MLP kernel runs too. In a gradient that a few numbers make up (narrow
        # heads, two choices, few tokens), whether our rounding or stock's comes out smaller is a matter of luck.
        preset = PRESETS["tiny"]._replace(choices=4, heads=(2, 1, 128))
        preset = preset._replace(width=64) if packed_as else preset  # a whole number of any format's groups
        if device.type != "cpu":  # a width that gets the same kernels as real models do
            preset = PRESETS["small"]._replace(choices=4, heads=(4, 2, 128), width=512)
        config = models.preset_config(preset, args.layers or 3, mlp_only_layers=[] if args.layers == 1 else [0])
    else:
        cut = args.layers and models.cut_config(args.model, args.layers, args.experts)
        config = cut or models.read_config(args.model)
        skeleton = models.skeleton(config, dtype)
        _require_support(skeleton)
        # The weights and one set of gradients; in 16 bits, also both of them in fp32.
        needed = models.bytes_needed(skeleton, 8 if dtype.itemsize == 4 else 12, packed_as)
        machine.require_memory(needed, device.type, _TO_FIT)
    loaded = args.model is not None and not args.layers
    if loaded:
        model = _load(args.model, config, dtype, device, packed_as)
    else:
        with blamed("transformers cannot build a model from this config"):
            model = models.build(config, dtype, device, packed_as)
        models.fill_blanks(model)
        models.keep_tokens_apart(model)
    models.give_loss(model)
    model.eval()  # no dropout or jitter, which would differ between the runs
    model.training = True  # of the outermost module alone, whose loss is fused only in training
    return model


def _load(name: str, config: Any, dtype: torch.dtype, device: torch.device, packed_as: str | None) -> torch.nn.Module:
    from moepatch.measure import models, packing

    stored = packed_as and packing.format_of(config)
    if stored and stored != packed_as:
        raise moepatch.OptionError(
            f"the checkpoint is {stored}; --quantize {packed_as} needs --layers, or plain weights"
        )
    with moepatch.patched(enable="quantized", disable="all") if stored else contextlib.nullcontext():
        model = models.load(name, config, dtype, hint=" (--layers N needs only the config)")
    if packed_as and not stored:
        packing.pack_experts(model, packed_as, device)
    return model.to(device).train()


def _require_support(skeleton: torch.nn.Module) -> None:
    with warnings.catch_warnings(), moepatch.patched(strict=False):
        warnings.simplefilter("ignore", moepatch.MoepatchWarning)
        unreached = moepatch.status(skeleton).to_dict()["unreached"]
    for module in unreached:
        if not module["module"] and "is not a supported" in module["reason"]:
            raise moepatch.OptionError(module["reason"])


def _try_stock(model: Any) -> None:
    """What fails here is the config's fault. What fails only later is ours, and keeps its traceback."""
    import torch

    from moepatch.measure import models

    ids = torch.zeros(1, 2, dtype=torch.int64, device=next(model.parameters()).device)
    blame = blamed("stock transformers cannot run this config's model")
    with moepatch.patched(disable="all"), models.eager_experts(model), torch.no_grad(), blame:
        model(**models.text_batch(model, ids))


def _require_finite_stock(step: Step, dtype: torch.dtype) -> None:
    from moepatch.measure.weights import overflow_hint

    # In 16 bits a limit is a multiple of stock's own error.
    broken = [check.name for check in step.checks if math.isnan(check.limit)]
    if broken or not math.isfinite(step.stock_loss):
        what = broken[0] if math.isfinite(step.stock_loss) else "the loss"
        raise moepatch.OptionError(
            f"stock transformers itself gives NaN or infinity for {what}, so nothing can be compared"
            + overflow_hint(dtype)
        )


def _groups_to_name(model: Any, backend: str) -> frozenset[str]:
    """A batch as short as these goes without the fused loss unless that is named, and a user's batches are longer."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", moepatch.MoepatchWarning)  # the steps warn again
        with moepatch.patched(backend=backend):
            status = moepatch.status(model).to_dict()
    reached = "lm_head" in model._modules and all(module["module"] for module in status["unreached"])
    named = resolve(None, None, None, None, None).enable
    return named | {"loss"} if reached and "loss" in status["environment"]["groups"] else named


def _train(model: Any, steps: int, tokens: int, backend: str, named: frozenset[str]) -> dict[str, Any]:
    import torch

    from moepatch.measure import few_numbers, models, packing
    from moepatch.measure.parity import compare_step

    dtype, device = models.dtype_of(model), next(model.parameters()).device
    scale, warned = 1024.0 if dtype == torch.float16 else 1.0, set[str]()

    def new_batch(advance: Callable[[int], None]) -> Step:
        # Special tokens, which may stand for images, have the highest ids.
        ids = torch.randint(model.config.get_text_config().vocab_size * 9 // 10, (1, tokens), device=device)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", moepatch.MoepatchWarning)  # the report has them
            step = compare_step(model, models.text_batch(model, ids), backend=backend, enable=named, loss_scale=scale)
        warned.update(str(warning.message) for warning in caught)
        _require_finite_stock(step, dtype)
        advance(1)
        return step

    rows, failures, doubted = [], list[str](), set[str]()
    with progress_bar("steps", steps) as advance:
        for number in range(1, steps + 1):
            step = new_batch(advance)
            rows.append(_summarise(number, step))
            progress(f"step {number} of {steps}: loss {step.loss:.5f} patched, {step.stock_loss:.5f} stock")
            doubted |= few_numbers.in_doubt(step, dtype)
            failures += _failures(f"step {number}", [check for check in step.checks if check.name not in doubted])
            status = step.status
            _descend(model, step.gradients)
            del step
    checks: list[Check] = []
    batches = 0
    if doubted:
        progress(f"judging {len(doubted)} gradients of a few numbers over more batches")
        with progress_bar("batches at most", few_numbers.MOST_BATCHES) as advance:
            checks, batches = few_numbers.judge_together(doubted, partial(new_batch, advance))
    failures += _failures(f"over {batches} batches", checks)
    failures += [f"the kernel does not expand {name} as its format does" for name in packing.wrongly_expanded(model)]
    failures += _not_fused(status, backend, "\n".join(warned), has_experts=bool(models.moe_blocks(model)))
    if "loss" in named and "loss" in status["environment"]["groups"] and not _fused_loss(status):
        failures.append("the loss group is on, and the model's loss did not go through it")
    pooled = [{**check._asdict(), "batches": batches} for check in checks]
    return {"passed": not failures, "failures": failures, "steps": rows, "pooled": pooled, "status": status}


def _failures(when: str, checks: list[Check]) -> list[str]:
    return [f"{when}, {c.name}: error {c.error:.2e}, limit {c.limit:.2e}" for c in checks if not c.passed]


def _descend(model: Any, gradients: dict[str, torch.Tensor]) -> None:
    """One SGD step of a fixed length. Both runs continue from these weights, so that errors do not compound."""
    norm = sum(float(gradient.float().norm()) ** 2 for gradient in gradients.values()) ** 0.5
    if 0 < norm < float("inf"):
        for name, gradient in gradients.items():
            model.get_parameter(name).data.sub_(gradient, alpha=0.1 / norm)


def _summarise(number: int, step: Step) -> dict[str, Any]:
    closest = max(step.checks, key=lambda c: (not c.passed, c.error / c.limit if c.limit else 0))
    return {
        "step": number,
        "loss": step.loss,
        "stock_loss": step.stock_loss,
        "checks": len(step.checks),
        "closest": closest._asdict(),
        "routed_tokens": step.routed_tokens,
        "routing_flips": step.flips,
    }


def _not_fused(status: dict[str, Any], backend: str, warned: str, has_experts: bool) -> list[str]:
    """Stock agreeing with stock proves nothing. A fallback that gave no warning is by design, and is no failure."""
    patches = status["patches"]
    failures = [
        f"{p['target']} ran the original code: {why}" for p in patches for why in p["fallbacks"] if why in warned
    ]
    failures += [f"{problem['what']} is not patched: {problem['reason']}" for problem in status["problems"]]
    if not any(p["calls"].get(backend) for p in patches):
        why = "" if status["environment"]["groups"] else ": MOEPATCH_DISABLE turns every group off"
        failures.append(f"nothing ran on backend {backend}{why}")
        return failures
    groups = status["environment"]["groups"]
    fused = any(patch["calls"] for patch in patches if patch["group"] == "experts")
    if has_experts and "experts" in groups and not fused and not failures:
        reasons = [module["reason"] for module in status["unreached"] if module["module"].endswith("experts")]
        failures.append(": ".join(["the experts did not run fused", *reasons[:1]]))
    return failures


def _fused_loss(status: dict[str, Any]) -> bool:
    return any(patch["calls"] for patch in status["patches"] if patch["group"] == "loss")


def _sections(report: dict[str, Any]) -> list[Section]:
    header = ("step", "loss", "stock loss", "routing flips", "checks", "closest to its limit")
    rows = []
    for step in report["steps"]:
        closest = "{error:.1e} of {limit:.1e}: {name}".format(**step["closest"])
        flips = f"{step['routing_flips']} of {step['routed_tokens']}"
        rows.append(
            (str(step["step"]), f"{step['loss']:.5f}", f"{step['stock_loss']:.5f}", flips, str(step["checks"]), closest)
        )
    for check in report["pooled"]:
        rows.append(("", "", "", "", "1", "{error:.1e} of {limit:.1e} over {batches} batches: {name}".format(**check)))
    status = report["status"]
    used = [patch for patch in status["patches"] if patch["calls"] or patch["fallbacks"]]
    failures = report["failures"]
    compared = "the fused loss" if _fused_loss(status) else "the loss"
    verdict = [f"PASSED: {compared}, the logits and every gradient match stock transformers."]
    if failures:
        verdict = ["FAILED:", *(f"  {failure}" for failure in failures[:12])]
        verdict += [f"  and {len(failures) - 12} more"] if len(failures) > 12 else []
        if report["dtype"] != "float32":
            verdict.append("In 16 bits an error just over its limit can be the luck of rounding: try --dtype fp32.")
            verdict.append("On Hopper fp32 does not test the Gluon kernels: compare with MOEPATCH_GLUON=0 too.")
    verdict.append(f"Checked {_describe(report)}.")
    return [*sections({**status, "patches": used}), Table(header, rows), verdict]
