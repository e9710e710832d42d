"""Step times of verl's FSDP engine on one GPU, with moepatch and without, and whether the numbers agree.

usage: python benchmarks/verl_engine.py [--layers N] [--strategy fsdp fsdp2]

The model is Qwen3-30B-A3B with random weights, cut to a few layers and to the same share of its vocabulary. The engine
runs with its defaults: fp32 master weights, bf16 compute, AdamW, remove-padding and gradient checkpointing. The
learning rate is zero, so that both sides see the same weights. Exits with 1 if a patch fell back, or if our eval and
training log-probs differ in a bit.
"""

from __future__ import annotations

import argparse
import gc
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from verl.trainer.config import CheckpointConfig
from verl.utils import tensordict_utils, torch_functional
from verl.workers.config import FSDPEngineConfig, FSDPOptimizerConfig, HFModelConfig, TrainingWorkerConfig
from verl.workers.engine_workers import TrainingWorker
from verl.workers.utils.losses import sft_loss

import moepatch
from moepatch.measure import models
from moepatch.measure.presets import PRESETS

LENGTHS = (1500, 2596, 700, 3396) * 4
MICRO_BATCH = 8192
ALL_LAYERS = 48


def new_worker(folder: str, strategy: str) -> Any:
    import tokenizers
    import transformers

    # verl wants a tokenizer beside the model, though nothing here uses it.
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="a", eos_token="a").save_pretrained(folder)
    model = HFModelConfig(path=folder, external_lib="moepatch.verl", override_config={"attn_implementation": "sdpa"})
    assert model.use_remove_padding and model.enable_gradient_checkpointing
    limits = {"max_token_len_per_gpu": MICRO_BATCH, "infer_max_token_len_per_gpu": MICRO_BATCH}
    worker = TrainingWorker(
        TrainingWorkerConfig(
            model_type="language_model",
            model_config=model,
            engine_config=FSDPEngineConfig(strategy=strategy, **limits),
            optimizer_config=FSDPOptimizerConfig(lr=0.0, total_training_steps=100),
            checkpoint_config=CheckpointConfig(),
        )
    )
    worker.reset()
    return worker


def batch(**settings: Any) -> Any:
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(3000, (length,), generator=generator) for length in LENGTHS]
    columns = {"input_ids": rows, "position_ids": [torch.arange(n) for n in LENGTHS]}
    columns["loss_mask"] = [torch.ones_like(row) for row in rows]
    nested = {name: torch.nested.as_nested_tensor(column, layout=torch.jagged) for name, column in columns.items()}
    return tensordict_utils.get_tensordict(nested, {"temperature": 1.0, **settings})


def median_ms(run: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        torch.cuda.synchronize()
        began = time.perf_counter()
        run()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return 1e3 * statistics.median(times)


def measure(worker: Any, side: str) -> tuple[torch.Tensor, bool]:
    """The log-probs, and whether the eval pass and the training pass gave the same bits."""
    seen = []

    def loss(model_output: Any, **rest: Any) -> Any:
        seen.append(model_output["log_probs"].values().detach())
        return sft_loss(None, model_output, **rest)

    worker.set_loss_fn(loss)
    worker.infer_batch(batch())
    metrics = tensordict_utils.get(worker.train_batch(batch()), "metrics")
    evaluated, trained = torch.cat(seen).chunk(2)
    same = torch.equal(evaluated, trained)
    torch.cuda.reset_peak_memory_stats()
    log_prob_ms = median_ms(lambda: worker.infer_batch(batch(compute_loss=False)))
    update_ms = median_ms(lambda: worker.train_batch(batch()))
    print(
        f"  {side:8} log-probs {log_prob_ms:.0f} ms, update {update_ms:.0f} ms, "
        f"peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB, gradient norm {float(metrics['grad_norm']):.5f}, "
        f"eval and training log-probs {'bitwise equal' if same else 'DIFFER'}"
    )
    return evaluated.float(), same


def compare(folder: str, strategy: str) -> bool:
    print(f"strategy={strategy}")
    worker = new_worker(folder, strategy)
    with moepatch.patched(disable="all"):
        stock, _ = measure(worker, "stock")
    ours, same = measure(worker, "moepatch")
    patches = moepatch.status().to_dict()["patches"]
    fused = sorted({patch["group"] for patch in patches if patch["calls"].get("triton")})
    fallbacks = [reason for patch in patches for reason in patch["fallbacks"]]
    print(f"  log-probs differ by {(ours - stock).abs().mean():.4f} on average; fused: {fused}; fallbacks: {fallbacks}")
    moepatch.revert()  # forgets the calls
    moepatch.apply()
    return same and not fallbacks and fused == ["experts", "rms_norm", "rope", "router"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--strategy", nargs="+", choices=("fsdp", "fsdp2"), default=["fsdp", "fsdp2"])
    args = parser.parse_args()
    # Without flash-attn verl takes log-probs one token at a time, which would hide all else. This one is verl's too.
    torch_functional.logprobs_from_logits_v2 = torch_functional.logprobs_from_logits_naive
    print(
        f"{torch.cuda.get_device_name()}, {args.layers} layers, {sum(LENGTHS)} tokens in micro-batches of {MICRO_BATCH}"
    )
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        os.environ.update(
            DIST_INIT_METHOD=f"file://{folder}/rendezvous", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo"
        )
        torch.manual_seed(0)
        preset = PRESETS["qwen3-30b-a3b"]
        vocabulary = preset.vocabulary * args.layers // ALL_LAYERS // 128 * 128
        config = models.preset_config(preset._replace(vocabulary=vocabulary), args.layers)
        models.build(config, torch.bfloat16, torch.device("cuda")).save_pretrained(folder)
        passed = []
        for strategy in args.strategy:
            gc.collect()
            torch.cuda.empty_cache()
            passed.append(compare(folder, strategy))
        torch.distributed.destroy_process_group()
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
