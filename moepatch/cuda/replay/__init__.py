"""Record the allocations and launches of a function and of its backward, and replay them on other tensors.

A decoder layer spends far longer in Python than its kernels take to launch, and all of a model's layers do the same
work. So one layer is recorded for each shape, and all replay it. Unlike a CUDA graph, a recording holds no memory and
no address: it suits lengths that change every step, and weights that move.

- `recorder`: a dispatch mode that lists what a function does, and launches nothing.
- `memory`: where the buffers in such a list lie.
- `program` and `launches`: turn the list into steps that take little time on the host.
- `recording`: records a forward and its backward, and runs them.
"""
