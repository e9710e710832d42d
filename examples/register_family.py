"""Put a model whose code lives outside transformers on the fused kernels.

    python examples/register_family.py

Remote code is usually a modeling file of transformers with its classes renamed, so the example writes such a
repository and loads it. With a real one, the three lines that name moepatch are all you need.
"""

from __future__ import annotations

import inspect
import re
import tempfile
from pathlib import Path

import torch
import transformers
from transformers.models.qwen3_moe import modeling_qwen3_moe

import moepatch


def write_repository(folder: Path) -> None:
    """Qwen3-MoE as "Acme", at a tiny size."""
    source = re.sub(r"Qwen3Moe(?!Config)", "Acme", inspect.getsource(modeling_qwen3_moe))
    source = source.replace("from ... import", "from transformers import").replace("from ...", "from transformers.")
    source = source.replace("from .configuration_", "from transformers.models.qwen3_moe.configuration_")
    # This decorator writes transformers' own documentation, and looks for the file inside that package.
    source = re.sub(r"^ *@auto_docstring\n", "", source, flags=re.M)
    (folder / "modeling_acme.py").write_text(source, encoding="utf-8")
    config = transformers.Qwen3MoeConfig(
        vocab_size=256,
        hidden_size=64,
        moe_intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=4,
        num_experts_per_tok=2,
        auto_map={"AutoModelForCausalLM": "modeling_acme.AcmeForCausalLM"},
    )
    config.save_pretrained(folder)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "acme")
        folder.mkdir()
        write_repository(folder)
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=True).to(device)
    ids = torch.randint(256, (2, 16), device=device)
    stock = model(input_ids=ids, labels=ids).loss

    moepatch.register_family(type(model).__module__, like="qwen3_moe")
    moepatch.apply(backend="auto" if device == "cuda" else "reference", strict=True)
    fused = model(input_ids=ids, labels=ids).loss
    fused.backward()
    print(moepatch.status(model))
    print(f"\nloss: stock {stock.item():.6f}, patched {fused.item():.6f}")


if __name__ == "__main__":
    main()
