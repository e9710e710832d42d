"""Train a Qwen3-MoE with expert parallelism and FSDP2, on CPUs or on GPUs.

    torchrun --nproc-per-node 2 examples/expert_parallel.py
    torchrun --nproc-per-node 8 examples/expert_parallel.py --ep 4 --checkpoint run     # again with --ep 8 to resume
    torchrun --nproc-per-node 8 examples/expert_parallel.py --model Qwen/Qwen3-30B-A3B --export tuned
    torchrun --nproc-per-node 8 examples/expert_parallel.py --model Qwen/Qwen3-30B-A3B --lora 16 --export adapter

By default a small new model reads the Python language reference as bytes. It needs transformers 5, and PEFT for --lora.
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import moepatch
from moepatch.parallel import Plan, clip_grad_norm_, expert_parallelize, set_fsdp_prefetch

TEXT = "\n".join(topics.values())


def small_config(size: int) -> Any:
    return transformers.Qwen3MoeConfig(
        vocab_size=256,
        hidden_size=size,
        moe_intermediate_size=size // 2,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=size // 4,
        num_experts=16,
        num_experts_per_tok=4,
        norm_topk_prob=True,
    )


def with_adapters(model: Any, rank: int) -> Any:
    if not rank:
        return model
    import peft

    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    settings = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=["q_proj", "v_proj"], target_parameters=experts)
    return peft.get_peft_model(model, settings)


def build(config: Any, ep: int, dispatcher: str, lora: int, device: torch.device) -> Any:
    """On the meta device until it is sharded, so that no device ever holds all the experts."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        decoder, model = model.model, with_adapters(model, lora)
    ranks = dist.get_world_size()
    everyone = init_device_mesh(device.type, (ranks,))
    mesh = init_device_mesh(device.type, (ranks // ep, ep), mesh_dim_names=("fsdp", "ep"))
    expert_parallelize(model, mesh, Plan(dispatcher=dispatcher))

    policy = MixedPrecisionPolicy(None if device.type == "cpu" else torch.bfloat16, torch.float32)
    for layer in decoder.layers:
        if hasattr(layer.mlp, "experts"):
            fully_shard(layer.mlp.experts, mesh=mesh["fsdp"], mp_policy=policy)
        fully_shard(layer, mesh=everyone, mp_policy=policy)
    fully_shard(model, mesh=everyone, mp_policy=policy)
    set_fsdp_prefetch(model)
    model.to_empty(device=device)
    decoder.rotary_emb = type(decoder.rotary_emb)(config).to(device)  # no state dict holds its buffers
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model.train()


def load_first_weights(model: Any, name: str | None, lora: int) -> None:
    """Rank 0 holds them in host memory, and sends one tensor at a time."""
    auto, weights = transformers.AutoModelForCausalLM, {}
    if dist.get_rank() == 0:
        whole = auto.from_pretrained(name, dtype=torch.float32) if name else auto.from_config(model.config)
        weights = with_adapters(whole, lora).state_dict()
    options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    states.set_model_state_dict(model, weights, options=options)


def training_state(model: Any, optimizer: torch.optim.Optimizer, step: int) -> dict[str, Any]:
    model_state, optimizer_state = states.get_state_dict(model, optimizer)
    return {"model": model_state, "optimizer": optimizer_state, "step": step}


def resume(model: Any, optimizer: torch.optim.Optimizer, folder: Path) -> int:
    """Each rank reads its own shards, whatever the degree at which they were saved. Returns the next step."""
    state = training_state(model, optimizer, 0)
    dcp.load(state, checkpoint_id=folder)
    states.set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return state["step"]


def train(args: argparse.Namespace, device: torch.device) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if args.model:
        config = transformers.AutoConfig.from_pretrained(args.model)
        tokens = transformers.AutoTokenizer.from_pretrained(args.model)(TEXT)["input_ids"]
    else:
        config, tokens = small_config(32 if device.type == "cpu" else 512), list(TEXT.encode())
    sequences = torch.tensor(tokens[: len(tokens) // args.length * args.length]).view(-1, 1, args.length)

    torch.manual_seed(0)
    model = build(config, args.ep or ranks, args.dispatcher, args.lora, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5 if args.model else 3e-3)
    if args.checkpoint and (args.checkpoint / ".metadata").exists():
        first = resume(model, optimizer, args.checkpoint)
    else:
        first = 0
        load_first_weights(model, args.model, args.lora)

    for step in range(first, first + args.steps):
        ids = sequences[(step * ranks + rank) % len(sequences)].to(device)
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        norm = clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        mean = loss.detach() / ranks
        dist.all_reduce(mean)
        if rank == 0:
            print(f"step {step}: loss {mean:.4f}, gradient norm {norm:.4f}", flush=True)

    if args.checkpoint:
        dcp.save(training_state(model, optimizer, first + args.steps), checkpoint_id=args.checkpoint)
    if args.export:
        options = states.StateDictOptions(full_state_dict=True, cpu_offload=True, ignore_frozen_params=args.lora > 0)
        weights = states.get_model_state_dict(model, options=options)
        model.save_pretrained(args.export, state_dict=weights, is_main_process=rank == 0)
    if rank == 0:
        print(moepatch.status(model))


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ep", type=int, help="how many ranks share the experts (default: all)")
    parser.add_argument("--dispatcher", default="fused", choices=["fused", "eager"])
    parser.add_argument("--model", help="a folder or hub name")
    parser.add_argument("--lora", type=int, default=0, metavar="RANK", help="train only adapters of this rank")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=128, help="tokens on each rank in a step")
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from, if it is filled, and to save to")
    parser.add_argument("--export", type=Path, help="a folder for a model or an adapter that loads without moepatch")
    args = parser.parse_args(argv)
    if "RANK" not in os.environ:
        parser.error("start it with torchrun")
    if args.ep is not None and (args.ep < 1 or int(os.environ["WORLD_SIZE"]) % args.ep):
        parser.error("--ep must divide the number of ranks")
    return args


def main() -> None:
    args, device = parse(), torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    moepatch.apply()  # for the norms, RoPE and routers: the experts need no patch
    train(args, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
