"""PEFT's LoRA adapters, read as low-rank factors for the ops. Nothing here imports PEFT.

- `stacked`: `target_parameters`, where one `ParamWrapper` per tensor wraps the experts module.
- `hf.v4.listed_lora`: `target_modules` on transformers 4, where each of an expert's Linears has a wrapper of its own.
- `dense`: `target_modules` anywhere else, such as attention.
- `linear`: how those two read a Linear's wrapper.
- `factors`: the checks that all make of an adapter's tensors.
"""

MODULE = "peft.tuners.lora.layer"
BNB_MODULE = "peft.tuners.lora.bnb"
DENSE = "Linear.forward"
STACKED = "ParamWrapper.forward"
LISTED = "Linear"
"""Not a function: the patch changes nothing, and only lets the experts' patch read PEFT's Linears."""
