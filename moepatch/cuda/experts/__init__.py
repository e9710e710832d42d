"""The experts op: sort the slots by expert, run grouped products over the sorted rows, and combine per token.

`op` is the entry, `plan` chooses the kernels, and `passes` launches them. A slot is one of a token's K choices.
"""
