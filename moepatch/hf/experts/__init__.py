"""Modules that hold all their experts in stacked tensors: what each computes, and how it is fused.

- `description`: the one account of such a module. Its patch, `status(model)` and expert parallelism all go by it.
- `contract`, `gates`: describe a class under transformers' `use_experts_implementation`, whatever its name.
- `llama4`, `dbrx`: the two architectures with a layout of their own. transformers 4's are in `hf.v4.stacked`.
- `stacked`: the fused forward of them all.
"""
