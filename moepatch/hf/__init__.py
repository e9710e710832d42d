"""Hugging Face transformers: the table of families, and adapters from their modules to the ops.

`families` and `patches` load with moepatch itself. All that needs torch waits until a modeling module is imported.
"""
