"""Step times of verl's FSDP engine on one GPU: stock, and moepatch without its loss, by default, and with R2 replay.

usage: python benchmarks/verl_engine.py [--layers N] [--vocabulary V] [--strategy fsdp fsdp2] [--profile]

The model is Qwen3-30B-A3B with random weights, cut to a few layers and to the same share of its vocabulary. The engine
runs with its defaults: fp32 master weights, bf16 compute, AdamW, remove-padding and gradient checkpointing. The
learning rate is zero, so that all sides see the same weights. As in PPO, only the eval pass computes the entropy.

verl's default attention needs the flash-attn package. On a GPU every side gets torch's own copy of that kernel instead
(torch 2.11 on). `--attention sdpa` runs the whole micro-batch under a mask, which is several times the work.

Exits with 1 unless the expected groups ran fused, nothing fell back, and our eval and training log-probs are equal bit
for bit. It does not start Ray.
"""

from __future__ import annotations

import argparse
import gc
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

os.environ.update(HF_HUB_OFFLINE="1", RAY_ENABLE_AUTO_CONNECT="0")  # or a call into Ray's API would start it

import tokenizers
import torch
import transformers
from torch import Tensor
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

MICRO_BATCH = 8192
LENGTHS = (1500, 2596, 700, 3396) * 4
"""For micro-batches of that size."""
WITHOUT_LOSS = {"experts", "layer", "rms_norm", "rope", "router"}
SIDES = {
    "stock": ("all", set()),
    "no loss": ("loss", WITHOUT_LOSS),
    "moepatch": (None, WITHOUT_LOSS | {"loss"}),
    "replay": (None, WITHOUT_LOSS | {"loss"}),
}
"""What each side disables, and the groups that must run on it."""


class Numbers(NamedTuple):
    log_probs: Tensor
    entropy: Tensor
    training_log_probs: Tensor
    gradient_norm: float
    routed_experts: Tensor | None


def packed_attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, *, position_ids: Tensor, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """q, k and v are [1, heads, T, width]. The host waits for the lengths, as in transformers' flash attention."""
    from torch.nn.attention.varlen import varlen_attn

    starts = (position_ids[0] == 0).nonzero()[:, 0]
    bounds = torch.nn.functional.pad(starts, (0, 1), value=q.shape[2]).int()
    longest = int(bounds.diff().max())
    k, v = (part[0].transpose(0, 1).repeat_interleave(module.num_key_value_groups, 1) for part in (k, v))
    out = varlen_attn(q[0].transpose(0, 1), k, v, bounds, bounds, longest, longest, scale=scaling, window_size=(-1, 0))
    return out[None], None


def write_model(folder: str, args: argparse.Namespace) -> None:
    config = models.preset_config(PRESETS[args.model]._replace(vocabulary=args.vocabulary), args.layers)
    job.build(config, torch.bfloat16, torch.device(get_device_name())).save_pretrained(folder)
    # verl wants a tokenizer beside the model, though nothing here uses it.
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="a", eos_token="a").save_pretrained(folder)


def new_worker(folder: str, strategy: str, args: argparse.Namespace) -> Any:
    attention = {"attn_implementation": args.attention}
    model = HFModelConfig(path=folder, external_lib="moepatch.verl", override_config=attention)
    assert model.use_remove_padding and model.enable_gradient_checkpointing
    limits = {"max_token_len_per_gpu": args.micro_batch, "infer_max_token_len_per_gpu": args.micro_batch}
    worker = TrainingWorker(
        TrainingWorkerConfig(
            model_type="language_model",
            model_config=model,
            # verl would compile only its entropy, which no timed pass computes.
            engine_config=FSDPEngineConfig(strategy=strategy, use_torch_compile=False, **limits),
            optimizer_config=FSDPOptimizerConfig(lr=0.0, total_training_steps=100),
            checkpoint_config=CheckpointConfig(),
        )
    )
    worker.reset()
    return worker


def batch(rows: list[Tensor], routed_experts: Tensor | None = None, **settings: Any) -> Any:
    columns = {"input_ids": rows, "position_ids": [torch.arange(len(row)) for row in rows]}
    columns["loss_mask"] = [torch.ones_like(row) for row in rows]
    nested = {name: torch.nested.as_nested_tensor(column, layout=torch.jagged) for name, column in columns.items()}
    if routed_experts is not None:
        nested["routed_experts"] = routed_experts
    return tensordict_utils.get_tensordict(nested, {"temperature": 1.0, **settings})


def median_ms(run: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        get_torch_device().synchronize()
        began = time.perf_counter()
        run()
        get_torch_device().synchronize()
        times.append(time.perf_counter() - began)
    return 1e3 * statistics.median(times)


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


def print_profile(name: str, run: Callable[[], object]) -> None:
    with torch.profiler.profile() as trace:
        run()
    on_device = get_device_name() != "cpu"
    events = [event for event in trace.key_averages() if (event.device_type.name != "CPU") == on_device]
    ms = {e.key: (e.self_device_time_total if on_device else e.self_cpu_time_total) / 1e3 for e in events}
    print(f"  {name}, in ms:")
    for key in sorted(ms, key=lambda key: -ms[key])[:40]:
        print(f"    {ms[key]:7.2f}  {key[:150]}")


def compare(folder: str, strategy: str, args: argparse.Namespace, rows: list[Tensor]) -> bool:
    passed, device = True, get_torch_device()
    gc.collect()
    device.empty_cache()
    left_over = device.memory_allocated()  # an earlier engine's flat parameters outlive it
    worker = new_worker(folder, strategy, args)
    for side, (disable, expected) in SIDES.items():
        moepatch.revert()  # forgets the calls
        moepatch.apply(disable=disable)
        if side == "replay":
            object.__setattr__(worker.engine.engine_config, "router_replay", EngineRouterReplayConfig(mode="R2"))
        first = numbers_of(worker, rows)
        device.reset_peak_memory_stats()
        log_prob_ms = median_ms(lambda: worker.infer_batch(batch(rows, compute_loss=False)))
        update_ms = median_ms(lambda routed=first.routed_experts: worker.train_batch(batch(rows, routed)))
        peak = (device.max_memory_allocated() - left_over) / 2**30
        last = numbers_of(worker, rows)  # by now the layers replay what they have recorded
        others = (first.training_log_probs, last.log_probs, last.training_log_probs)
        same = all(torch.equal(first.log_probs, other) for other in others)
        print(
            f"  {side:8} log-probs {log_prob_ms:.0f} ms, update {update_ms:.0f} ms, peak {peak:.1f} GiB, gradient norm "
            f"{last.gradient_norm:.5f}, eval and training log-probs {'bitwise equal' if same else 'DIFFER'}"
        )
        if side == "stock":
            stock = last
            continue
        print(f"    from stock's: {distance(last, stock)}")
        finite = math.isfinite(last.gradient_norm) and bool(last.entropy.isfinite().all())
        passed &= ran_as_expected(expected) and same and finite
    if args.profile:
        print_profile("log-probs", lambda: worker.infer_batch(batch(rows, compute_loss=False)))
        print_profile("update", lambda: worker.train_batch(batch(rows, last.routed_experts)))
    moepatch.revert()  # lets go of this model
    moepatch.apply()
    return passed


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=("qwen3-30b-a3b", "tiny"), default="qwen3-30b-a3b")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--vocabulary", type=int, help="default: the layers' share of the model's")
    parser.add_argument("--micro-batch", type=int, default=MICRO_BATCH, help="in tokens; a batch holds four times that")
    parser.add_argument("--strategy", nargs="+", choices=("fsdp", "fsdp2"), default=["fsdp", "fsdp2"])
    attention = "packed" if get_device_name() == "cuda" else "sdpa"
    parser.add_argument("--attention", choices=("packed", "sdpa"), default=attention)
    parser.add_argument("--profile", action="store_true", help="list the last side's kernels; slows later strategies")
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
    transformers.AttentionInterface.register("packed", packed_attention)
    torch.manual_seed(0)
    rows = [torch.randint(args.vocabulary, (length * args.micro_batch // MICRO_BATCH,)) for length in LENGTHS]
    print(
        f"{get_torch_device().get_device_name()}, transformers {transformers.__version__}, {args.layers} layers, "
        f"vocabulary {args.vocabulary}, {sum(map(len, rows))} tokens in micro-batches of {args.micro_batch}"
    )
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        os.environ.update(
            DIST_INIT_METHOD=f"file://{folder}/rendezvous", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo"
        )
        write_model(folder, args)
        for strategy in args.strategy:
            print(f"strategy={strategy}, at {time.perf_counter() - began:.0f} s")
            passed &= compare(folder, strategy, args, rows)
        torch.distributed.destroy_process_group()
    print(f"{'passed' if passed else 'FAILED'}, at {time.perf_counter() - began:.0f} s")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
