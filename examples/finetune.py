"""Fine-tune a Qwen3-MoE on a text file with `transformers.Trainer`. Two lines concern moepatch.

    python examples/finetune.py                      # a small new model, on the Python language reference
    python examples/finetune.py --model Qwen/Qwen3-30B-A3B --text notes.txt

A model folder without a tokenizer, such as one that this script saved, reads the text as bytes.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import moepatch

PYTHON_REFERENCE = "\n".join(topics.values())


def new_model() -> Any:
    size = 512 if torch.cuda.is_available() else 64
    config = transformers.Qwen3MoeConfig(
        vocab_size=256,
        hidden_size=size,
        intermediate_size=2 * size,
        moe_intermediate_size=size // 2,
        num_hidden_layers=4,
        mlp_only_layers=[0],
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=size // 4,
        num_experts=16,
        num_experts_per_tok=4,
        norm_topk_prob=True,
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def train(model: Any, tokens: list[int], steps: int, length: int, learning_rate: float) -> list[float]:
    """Returns the loss of every step."""
    if len(tokens) < length:
        raise SystemExit(f"the text has {len(tokens)} tokens, fewer than one sequence of {length}")
    sequences = torch.tensor(tokens[: len(tokens) // length * length]).view(-1, length)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = transformers.TrainingArguments(
            scratch,
            max_steps=steps,
            per_device_train_batch_size=8,
            learning_rate=learning_rate,
            warmup_steps=steps // 10,
            bf16=torch.cuda.is_available(),
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        dataset = [{"input_ids": ids, "labels": ids} for ids in sequences]
        trainer = transformers.Trainer(model, arguments, train_dataset=dataset)
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a hub name or folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--length", type=int, default=256, help="tokens per sequence")
    parser.add_argument("--learning-rate", type=float, help="default: 1e-5, or 1e-3 for a new model")
    parser.add_argument("--output", help="a folder to save the model in")
    args = parser.parse_args()
    text = args.text.read_text(encoding="utf-8-sig") if args.text else PYTHON_REFERENCE

    moepatch.apply()

    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model) if args.model else new_model()
    if model.config.vocab_size == 256:
        tokens = list(text.encode())
    else:
        tokens = transformers.AutoTokenizer.from_pretrained(args.model)(text)["input_ids"]
    losses = train(model, tokens, args.steps, args.length, args.learning_rate or (1e-5 if args.model else 1e-3))
    if args.output:
        model.save_pretrained(args.output)
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")

    print(moepatch.status(model))


if __name__ == "__main__":
    main()
