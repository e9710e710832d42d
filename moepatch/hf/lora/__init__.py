"""PEFT's LoRA adapters on experts, read as low-rank factors for the experts op. Nothing here imports PEFT.

- `stacked`: `target_parameters`, where one `ParamWrapper` per tensor wraps the experts module.
- `hf.v4.listed_lora`: `target_modules` on transformers 4, where each of an expert's Linears has a wrapper of its own.
- `factors`: the checks that both make of an adapter's tensors.
"""

MODULE = "peft.tuners.lora.layer"
STACKED = "ParamWrapper.forward"
LISTED = "Linear"
"""Not a function: PEFT's Linear stays as it is, and the patch only lets the experts' patch read it."""
