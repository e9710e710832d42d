"""Patches of libraries other than transformers."""
