"""LoRA fine-tune the experts and the attention of a Qwen3-MoE with stock PEFT. Two lines concern moepatch.

    python examples/lora.py                      # a small new model, on the Python language reference
    python examples/lora.py --model Qwen/Qwen3-30B-A3B --text notes.txt --output adapter/

Without a GPU the original code runs; MOEPATCH_BACKEND=reference runs the low-rank path in plain PyTorch.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import peft
import torch
import transformers
from finetune import PYTHON_REFERENCE, new_model, train

import moepatch


def lora_config(rank: int) -> peft.LoraConfig:
    attention = ["q_proj", "k_proj", "v_proj", "o_proj"]
    if transformers.__version__.startswith("4."):  # each expert is a module with three Linears
        targets = {"target_modules": [*attention, "gate_proj", "up_proj", "down_proj"]}
    else:
        targets = {"target_modules": attention, "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    return peft.LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, **targets)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a hub name or folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--length", type=int, default=256, help="tokens per sequence")
    parser.add_argument("--learning-rate", type=float, help="default: 1e-4, or 3e-3 for a new model")
    parser.add_argument("--output", help="a folder to save the adapter in")
    args = parser.parse_args()
    text = args.text.read_text(encoding="utf-8-sig") if args.text else PYTHON_REFERENCE

    moepatch.apply()

    transformers.set_seed(0)
    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
    if args.model:
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model, torch_dtype=dtype)
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    else:
        model = new_model().to(dtype)
    if model.config.vocab_size == 256:
        tokens = list(text.encode())
    else:
        tokens = transformers.AutoTokenizer.from_pretrained(args.model)(text)["input_ids"]
    model = peft.get_peft_model(model, lora_config(args.rank))
    model.print_trainable_parameters()
    losses = train(model, tokens, args.steps, args.length, args.learning_rate or (1e-4 if args.model else 3e-3))
    if args.output:
        model.save_pretrained(args.output)
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")

    print(moepatch.status(model))


if __name__ == "__main__":
    main()
