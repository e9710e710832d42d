"""Patched against stock, on the user's machine: the numbers for `moepatch verify`, the speed for `moepatch bench`."""
