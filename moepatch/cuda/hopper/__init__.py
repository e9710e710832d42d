"""The experts' products for Hopper, in Gluon: in each program one warpgroup loads, and two multiply and store.

They take 16-bit experts without biases, whose sides are multiples of 256. The interpreter cannot run them. Unlike the
plain kernels, they neither compute nor write the second half of a row tile that has only padding there.
"""
