"""Step times of verl's FSDP engine on one GPU: stock, and moepatch without its loss, by default, and with R2 replay.

usage: python benchmarks/verl_engine.py [--layers N] [--vocabulary V] [--strategy fsdp|fsdp2] [--profile]

The model is Qwen3-30B-A3B with random weights, cut to five layers, on which stock needs most of 80 GB, and to the same
share of its vocabulary. The engine runs with the defaults of its config class: fp32 master weights, bf16 compute,
AdamW, remove-padding, gradient checkpointing, and one reduction of the gradients for each batch. A micro-batch has
16,384 tokens, the default of PPO's `ppo_max_token_len_per_gpu`. The learning rate is zero, so that all sides see the
same weights. As in PPO, only the eval pass computes the entropy.

verl's default attention needs the flash-attn package. On a GPU every side gets torch's own copy of that kernel instead,
under transformers' `flash_attention_2` code and verl's wrapper around it.
`--attention sdpa` runs the whole micro-batch under a mask, which is several times the work.

Exits with 1 unless the expected groups ran fused, nothing fell back, and our eval and training log-probs are equal bit
for bit. It does not start Ray.
"""

from __future__ import annotations

import argparse
import cProfile
import math
import os
import pstats
import statistics
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

os.environ.update(HF_HUB_OFFLINE="1", RAY_ENABLE_AUTO_CONNECT="0")  # or a call into Ray's API would start it

import tokenizers
import torch
import transformers
from torch import Tensor
from transformers import modeling_flash_attention_utils
from verl.trainer.config import CheckpointConfig
from verl.utils import tensordict_utils, torch_functional
from verl.utils.device import get_device_name, get_torch_device
from verl.workers.config import FSDPEngineConfig, FSDPOptimizerConfig, HFModelConfig, TrainingWorkerConfig
from verl.workers.config.engine import EngineRouterReplayConfig
from verl.workers.engine_workers import TrainingWorker
from verl.workers.utils.losses import sft_loss

import moepatch
from moepatch.measure import job, models
from moepatch.measure.presets import PRESETS

MICRO_BATCH = 16384
LENGTHS = (1500, 2596, 700, 3396) * 8
"""For micro-batches of that size."""
WITHOUT_LOSS = {"experts", "layer", "rms_norm", "rope", "router"}
SIDES = {
    "stock": ("all", set()),
    "no loss": ("loss", WITHOUT_LOSS),
    "moepatch": (None, WITHOUT_LOSS | {"loss"}),
    "replay": (None, WITHOUT_LOSS | {"loss"}),
}
"""What each side disables, and the groups that must run on it."""
PACKAGES = ("moepatch", "verl", "tensordict", "transformers", "triton", "fsdp", "nested", "torch")
"""The host's profile is summed by the innermost of these folders."""
Passes = dict[str, Callable[[], object]]


class Numbers(NamedTuple):
    log_probs: Tensor
    entropy: Tensor
    training_log_probs: Tensor
    gradient_norm: float
    routed_experts: Tensor | None


def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float, softmax_scale: float, causal: bool,
) -> Tensor:  # fmt: skip
    """flash-attn's `flash_attn_varlen_func`, on torch's copy of its kernel."""
    bounds = cu_seqlens_q, cu_seqlens_k, int(max_seqlen_q), int(max_seqlen_k)
    return torch.ops.aten._flash_attention_forward(q, k, v, *bounds, dropout_p, causal, False, scale=softmax_scale)[0]


def write_config(folder: str, args: argparse.Namespace) -> None:
    preset = PRESETS[args.model]._replace(vocabulary=args.vocabulary)
    models.preset_config(preset, args.layers, architectures=["Qwen3MoeForCausalLM"]).save_pretrained(folder)
    # verl wants a tokenizer beside the model, though nothing here uses it.
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="a", eos_token="a").save_pretrained(folder)


def random_model(*, config: Any, torch_dtype: torch.dtype, **_: Any) -> Any:
    """Stands in for `from_pretrained`, so that no weights pass through the disk."""
    return job.build(config, torch_dtype, torch.device(get_device_name()))


def new_worker(folder: str, args: argparse.Namespace) -> Any:
    attention = {"attn_implementation": "sdpa"}
    model = HFModelConfig(path=folder, external_lib="moepatch.verl", override_config=attention)
    assert model.use_remove_padding and model.enable_gradient_checkpointing
    limits = {"max_token_len_per_gpu": args.micro_batch, "infer_max_token_len_per_gpu": args.micro_batch}
    worker = TrainingWorker(
        TrainingWorkerConfig(
            model_type="language_model",
            model_config=model,
            # verl would compile only its entropy, which no timed pass computes.
            engine_config=FSDPEngineConfig(strategy=args.strategy, use_torch_compile=False, **limits),
            optimizer_config=FSDPOptimizerConfig(lr=0.0, total_training_steps=100),
            checkpoint_config=CheckpointConfig(),
        )
    )
    with mock.patch.object(transformers.AutoModelForCausalLM, "from_pretrained", random_model):
        worker.reset()
    # Afterwards, since transformers builds no model for flash attention without the package.
    worker.engine.module.config._attn_implementation = args.attention
    get_torch_device().empty_cache()
    return worker


def batch(rows: list[Tensor], routed_experts: Tensor | None = None, **settings: Any) -> Any:
    columns = {"input_ids": rows, "position_ids": [torch.arange(len(row)) for row in rows]}
    columns["loss_mask"] = [torch.ones_like(row) for row in rows]
    nested = {name: torch.nested.as_nested_tensor(column, layout=torch.jagged) for name, column in columns.items()}
    if routed_experts is not None:
        nested["routed_experts"] = routed_experts
    return tensordict_utils.get_tensordict(nested, {"temperature": 1.0, **settings})


def turn_to(side: str, worker: Any) -> None:
    moepatch.revert()  # forgets the calls
    moepatch.apply(disable=SIDES[side][0])
    replay = EngineRouterReplayConfig(mode="R2" if side == "replay" else "disabled")
    object.__setattr__(worker.engine.engine_config, "router_replay", replay)


def passes_of(worker: Any, rows: list[Tensor], routed_experts: Tensor | None) -> Passes:
    evaluated, trained = batch(rows, compute_loss=False), batch(rows, routed_experts)
    return {"log-probs": lambda: worker.infer_batch(evaluated), "update": lambda: worker.train_batch(trained)}


def median_ms(run: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        get_torch_device().synchronize()
        began = time.perf_counter()
        run()
        get_torch_device().synchronize()
        times.append(time.perf_counter() - began)
    return 1e3 * statistics.median(times)


def peaks_of(worker: Any, passes: Passes) -> dict[str, float]:
    """In GiB, with the weights and the optimizer's state."""
    device, peaks, optimizer_step = get_torch_device(), {}, worker.engine.optimizer_step

    def end(phase: str) -> None:
        peaks[phase] = device.max_memory_allocated() / 2**30
        device.reset_peak_memory_stats()

    def step() -> Any:
        end("forward and backward")
        return optimizer_step()

    device.reset_peak_memory_stats()
    passes["log-probs"]()
    end("log-probs")
    with mock.patch.object(worker.engine, "optimizer_step", step):
        passes["update"]()
    end("optimizer")
    return peaks


def numbers_of(worker: Any, rows: list[Tensor]) -> Numbers:
    """From an eval pass and a training pass. The loss function sees the tokens of both in the same order."""
    seen: dict[str, list[Tensor]] = {"log_probs": [], "entropy": []}

    def loss(model_output: Any, **rest: Any) -> Any:
        for name in seen.keys() & model_output.keys():
            seen[name].append(model_output[name].values().detach().float())
        return sft_loss(None, model_output, **rest)

    worker.set_loss_fn(loss)
    routed = worker.infer_batch(batch(rows, calculate_entropy=True)).get("routed_experts", None)
    metrics = tensordict_utils.get(worker.train_batch(batch(rows, routed)), "metrics")
    evaluated, trained = torch.cat(seen["log_probs"]).chunk(2)
    return Numbers(evaluated, torch.cat(seen["entropy"]), trained, float(metrics["grad_norm"]), routed)


def distance(ours: Numbers, stock: Numbers) -> str:
    gaps = {"log-probs": (ours.log_probs - stock.log_probs).abs(), "entropy": (ours.entropy - stock.entropy).abs()}
    parts = [f"{name} {gap.mean():.2e} on average and {gap.max():.2e} at most" for name, gap in gaps.items()]
    return f"{', '.join(parts)}, gradient norm {ours.gradient_norm / stock.gradient_norm - 1:+.3%}"


def ran_as_expected(expected: set[str]) -> bool:
    patches = moepatch.status().to_dict()["patches"]
    backend = "triton" if get_device_name() == "cuda" else "reference"
    fused = {patch["group"] for patch in patches if patch["calls"].get(backend)}
    fallbacks = [f"{patch['target']}: {reason}" for patch in patches for reason in patch["fallbacks"]]
    print(
        f"    fused: {sorted(fused)}{'' if fused == expected else f', NOT {sorted(expected)}'}; fallbacks: {fallbacks}"
    )
    return fused == expected and not fallbacks


def trace_gpu(run: Callable[[], object]) -> tuple[float, Counter[str]]:
    """For how many ms any stream has a kernel or a copy running; and the ms of each kernel."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        run()
        torch.cuda.synchronize()
    events = [event for event in trace.events() if event.device_type.name == "CUDA" and not event.is_user_annotation]
    busy, covered, kernels = 0.0, -math.inf, Counter[str]()
    for start, end, name in sorted((event.time_range.start, event.time_range.end, event.name) for event in events):
        busy += max(0, end - max(start, covered))
        covered = max(covered, end)
        kernels[name] += (end - start) / 1e3
    return busy / 1e3, kernels


def print_host_profile(name: str, run: Callable[[], object]) -> None:
    """Without callees: cProfile's totals are wrong where threads take turns, as autograd's do."""
    with cProfile.Profile() as profile:
        run()
    functions = sorted(pstats.Stats(profile).stats.items(), key=lambda item: -item[1][2])
    by_package = Counter[str]()
    for (path, _, _), (_, _, own, _, _) in functions:
        folders = reversed(path.split(os.sep))
        by_package[next((part for part in folders if part in PACKAGES), "C and the rest")] += own
    shares = ", ".join(f"{package} {1e3 * own:.0f}" for package, own in by_package.most_common())
    print(f"  {name} on the host under cProfile, in ms, with waits for the GPU: {shares}")
    for (path, _, function), (_, calls, own, _, _) in functions[:20]:
        print(f"    {1e3 * own:7.2f}  {calls:5} calls  {os.path.basename(path)}: {function}")


def print_waits(name: str, run: Callable[[], object]) -> None:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        run()
        torch.cuda.set_sync_debug_mode("default")
    waits = Counter(f"{os.path.basename(w.filename)}:{w.lineno}" for w in caught if "synchroniz" in str(w.message))
    print(f"  {name} waits for the GPU at: {dict(waits)}")


def compare(worker: Any, rows: list[Tensor], profile: bool) -> bool:
    passed = True
    passes: dict[str, Passes] = {}
    wall: dict[str, dict[str, float]] = {}
    for side, (_, expected) in SIDES.items():
        turn_to(side, worker)
        first = numbers_of(worker, rows)
        passes[side] = passes_of(worker, rows, first.routed_experts)
        wall[side] = {name: median_ms(run) for name, run in passes[side].items()}
        peaks = ", ".join(f"{phase} {gib:.1f}" for phase, gib in peaks_of(worker, passes[side]).items())
        last = numbers_of(worker, rows)  # by now the layers replay what they have recorded
        others = (first.training_log_probs, last.log_probs, last.training_log_probs)
        same = all(torch.equal(first.log_probs, other) for other in others)
        times = ", ".join(f"{name} {ms:.0f} ms ({wall['stock'][name] / ms:.2f}x)" for name, ms in wall[side].items())
        print(
            f"  {side:8} {times}, gradient norm {last.gradient_norm:.5f}, "
            f"eval and training log-probs {'bitwise equal' if same else 'DIFFER'}\n    peak GiB: {peaks}"
        )
        if side == "stock":
            stock = last
            continue
        print(f"    from stock's: {distance(last, stock)}")
        finite = math.isfinite(last.gradient_norm) and bool(last.entropy.isfinite().all())
        passed &= ran_as_expected(expected) and same and finite
    if profile:
        turn_to("moepatch", worker)
        for name, run in passes["moepatch"].items():
            run()
            print_host_profile(name, run)
    if get_device_name() == "cuda":  # last, since every launch is slower once the GPU has been traced
        print_gpu_times(worker, passes, wall, profile)
    return passed


def print_gpu_times(worker: Any, passes: dict[str, Passes], wall: dict[str, dict[str, float]], kernels: bool) -> None:
    busy: dict[tuple[str, str], float] = {}
    for side in ("stock", "moepatch", "replay"):
        turn_to(side, worker)
        for name, run in passes[side].items():
            if kernels:
                print_waits(f"{side:8} {name}", run)
            ms, by_kernel = trace_gpu(run)
            busy[side, name] = ms
            ratio = busy["stock", name] / ms
            print(f"  {side:8} {name}: the GPU is busy for {ms:.0f} ms ({ratio:.2f}x) of {wall[side][name]:.0f}")
            for kernel, own in by_kernel.most_common(25 if kernels and side == "moepatch" else 0):
                print(f"    {own:7.2f}  {kernel[:150]}")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=("qwen3-30b-a3b", "tiny"), default="qwen3-30b-a3b")
    parser.add_argument("--layers", type=int, default=5)
    parser.add_argument("--vocabulary", type=int, help="default: the layers' share of the model's")
    parser.add_argument("--micro-batch", type=int, default=MICRO_BATCH, help="in tokens; a batch holds four times that")
    parser.add_argument("--strategy", choices=("fsdp", "fsdp2"), default="fsdp2")
    attention = "flash_attention_2" if get_device_name() == "cuda" else "sdpa"
    parser.add_argument("--attention", choices=("flash_attention_2", "sdpa"), default=attention)
    parser.add_argument("--profile", action="store_true", help="list the host's calls and waits, and the kernels")
    args = parser.parse_args()
    preset = PRESETS[args.model]
    args.vocabulary = args.vocabulary or preset.vocabulary * args.layers // preset.depth // 128 * 128
    return args


def main() -> int:
    args, began = parse(), time.perf_counter()
    sys.stdout.reconfigure(line_buffering=True)
    transformers.logging.disable_progress_bar()
    # Without flash-attn verl takes log-probs one token at a time, which would hide all else. This one is verl's too.
    torch_functional.logprobs_from_logits_v2 = torch_functional.logprobs_from_logits_naive
    modeling_flash_attention_utils._lazy_imports = lambda *_, **__: (None, varlen_attention, None, None, None)
    torch.set_num_threads(1)  # as Ray and torchrun set for their workers
    torch.manual_seed(0)
    rows = [torch.randint(args.vocabulary, (length * args.micro_batch // MICRO_BATCH,)) for length in LENGTHS]
    print(
        f"{get_torch_device().get_device_name()}, transformers {transformers.__version__}, {args.strategy}, "
        f"{args.layers} layers, vocabulary {args.vocabulary}, "
        f"{sum(map(len, rows))} tokens in micro-batches of {args.micro_batch}"
    )
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        os.environ.update(
            DIST_INIT_METHOD=f"file://{folder}/rendezvous", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo"
        )
        write_config(folder, args)
        worker = new_worker(folder, args)
        print(f"built, at {time.perf_counter() - began:.0f} s")
        passed = compare(worker, rows, args.profile)
        torch.distributed.destroy_process_group()
    print(f"{'passed' if passed else 'FAILED'}, at {time.perf_counter() - began:.0f} s")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
