"""Patches as data, their gates, the ordered manifest and its status. Nothing here knows of torch."""
