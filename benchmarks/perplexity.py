"""What NF4 experts cost a real model in perplexity, and what a short LoRA fine-tune on them wins back.

usage: python -m benchmarks.perplexity [--model NAME] [--sequences N] [--steps N]

The text is Python's language reference. The first sequences are scored, and the fine-tune sees only later ones. Only
the experts are quantised. Without a GPU it runs on the reference backend, in plain PyTorch.
"""

from __future__ import annotations

import argparse
import math
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
import transformers

import moepatch
from moepatch.cli.arguments import count

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@torch.no_grad()
def perplexity(model: Any, sequences: torch.Tensor) -> float:
    losses = [model.eval()(input_ids=ids, labels=ids).loss.item() for ids in sequences[:, None]]
    return math.exp(sum(losses) / len(losses))


def fine_tune(model: Any, sequences: torch.Tensor) -> Any:
    torch.manual_seed(0)
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=16, lora_alpha=32, target_modules=[], target_parameters=experts)
    )
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 2e-4)
    for ids in sequences[:, None]:
        model.train()(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--length", type=count, default=512, help="of a sequence")
    parser.add_argument("--sequences", type=count, default=8, help="to score")
    parser.add_argument("--steps", type=count, default=10, help="of the fine-tune, with one sequence each")
    args = parser.parse_args()
    # Some topics repeat others, and the fine-tune must not see the scored text.
    paragraphs = dict.fromkeys(paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    tokens = transformers.AutoTokenizer.from_pretrained(args.model)("\n\n".join(paragraphs))["input_ids"]
    sequences = torch.tensor(tokens[: (args.sequences + args.steps) * args.length], device=DEVICE).view(-1, args.length)
    scored, trained = sequences[: args.sequences], sequences[args.sequences :]

    def load(**options: Any) -> Any:
        auto = transformers.AutoModelForCausalLM
        return auto.from_pretrained(args.model, dtype=torch.bfloat16, device_map={"": DEVICE}, **options)

    print(f"bf16, stock: {perplexity(load(), scored):.3f}", flush=True)
    moepatch.apply(enable="quantized", backend="auto" if DEVICE.type == "cuda" else "reference", strict=True)
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True,
        llm_int8_skip_modules=["lm_head", ".*self_attn"],
    )  # fmt: skip
    model = load(quantization_config=settings)
    print(f"NF4 experts: {perplexity(model, scored):.3f}", flush=True)
    print(f"NF4 experts, after {args.steps} steps: {perplexity(fine_tune(model, trained), scored):.3f}")


if __name__ == "__main__":
    main()
