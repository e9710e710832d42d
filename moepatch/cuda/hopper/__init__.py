"""The experts' products for Hopper, as persistent, warp-specialised kernels in Gluon.

One program runs on each streaming multiprocessor (SM). It computes tiles of 128 x 256 of a product A @ B until none
is left, and its twelve warps have fixed roles:

    scheduler         1 warp         claims the next tile, looks up its expert, and tells the other roles
    TMA producer      1 warp         loads weights and sorted rows into the pipeline's stages
    gather producer   2 warps        loads tokens' rows with cp.async, since Hopper's TMA cannot gather
    consumers         2 x 4 warps    each multiply 64 of the tile's rows by wgmma, and run the epilogue on them

Packed weights add four more warps, the decoder, between the TMA producer and the consumers. In a long batch, programs
work in pairs that share B.

`products` and `weight_grads` hold the two kernels, each with its own scheduler and producers. The rest is shared:

    program     allocates shared memory and starts the roles; read this first
    pairs       how two programs claim tiles, load B and free stages together
    queues      messages from the scheduler to the other roles
    pipeline    the stages through which operands go from the producers to the consumers
    consumer    the main loop, which runs one tile's epilogue between the steps of the next
    epilogues   what an epilogue is, and the plain stores; `activation` and `activation_backward` have the others
    decoder     turns packed weights into B; `packed` prepares them on the host
    registers   a finished tile, packed into registers
    boxes, barriers, aliases    TMA descriptors, mbarriers, and names that differ between releases of Triton

Words used throughout:

    depth   the axis that a product sums over. K is not that axis: it is the number of experts that a token chooses.
    box     64 x 64 values of 16 bits, the unit in which shared memory is laid out and filled
    step    one box of depth: [128, 64] of A times [64, 256] of B
    slot    one choice of one token, numbered token * K + choice
    rows    the slots sorted by expert, with each expert padded to a multiple of 128: see `experts.sort.Order`

The kernels take 16-bit experts whose sides are multiples of 64. Triton's interpreter cannot run them. Unlike the
plain kernels, they neither compute nor write the half of a row tile that has only padding.
"""
