"""The `npu` backend: the ops of `moepatch.ops` on Ascend NPUs. It has not run on hardware.

torch_npu's operators are reached through `torch.ops.npu`, which an NPU tensor implies, so nothing here imports
torch_npu. They have no autocast rules: every operand is cast explicitly. Only the cross-entropy reads a value
back to the host.
"""
