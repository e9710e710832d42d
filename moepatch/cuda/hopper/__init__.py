"""The experts' products for Hopper, in Gluon. Each program stays on its processor, and its warps have fixed roles:

    planner       1 warp     draws the next tile, looks up its expert, and tells the others through queues
    copier        1 warp     fills the ring with sorted rows and weights, by TMA
    gatherer      2 warps    fills the ring with tokens' rows, where a product has those
    multipliers   2 x 4      each multiply half of the tile's rows, and store them

They take 16-bit experts whose sides are multiples of 256; `experts.choice` says which products. The interpreter cannot
run them. Unlike the plain kernels, they neither compute nor write the half of a row tile that has only padding.
"""
