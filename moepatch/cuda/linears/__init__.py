"""Dense Linears with LoRA adapters: `op` is the autograd function, and `low_rank` has the adapters' kernels."""
