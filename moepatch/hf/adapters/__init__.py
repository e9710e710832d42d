"""What stands in for transformers' functions. `hf.known` says which adapter serves which code.

An adapter takes the patch's `Site` and then the original's arguments by position. It returns what the original
would, or `None` to have the original run.
"""
