"""The `triton` backend: the ops of `moepatch.ops` on NVIDIA GPUs, or on CPU tensors in Triton's interpreter.

No kernel uses a float atomic, reads a value back to the host, tunes itself, or specialises on the token count.
Only the cross-entropy waits for the device, to learn which tokens it can skip.
"""
