"""LoRA fine-tune a model whose experts stay quantised, with stock PEFT. One line concerns moepatch.

python examples/qlora.py --model Qwen/Qwen3-30B-A3B --text notes.txt --output adapter/    # NF4, as it loads
python examples/qlora.py --model openai/gpt-oss-20b --text notes.txt --output adapter/    # MXFP4, as it is stored
"""

from __future__ import annotations

import argparse
from pathlib import Path

import peft
import torch
import transformers
from finetune import PYTHON_REFERENCE, train
from lora import lora_config

import moepatch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a hub name or folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 text file (default: the Python language reference)")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--length", type=int, default=256, help="tokens per sequence; a step has eight")
    parser.add_argument("--output", help="a folder to save the adapter in")
    args = parser.parse_args()
    text = args.text.read_text(encoding="utf-8-sig") if args.text else PYTHON_REFERENCE

    moepatch.apply(enable="quantized")

    transformers.set_seed(0)
    options = {"dtype": torch.bfloat16, "device_map": "auto"}
    if not hasattr(transformers.AutoConfig.from_pretrained(args.model), "quantization_config"):
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.bfloat16,
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, **options)
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    # In bf16 the adapters, their gradients and AdamW's state take half of what PEFT's default would.
    model = peft.get_peft_model(model, lora_config(16), autocast_adapter_dtype=False)
    tokens = transformers.AutoTokenizer.from_pretrained(args.model)(text)["input_ids"]
    losses = train(model, tokens, args.steps, args.length, 2e-4)
    if args.output:
        model.save_pretrained(args.output)
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")

    print(moepatch.status(model))


if __name__ == "__main__":
    main()
