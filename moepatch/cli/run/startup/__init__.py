"""`moepatch run` puts this folder on PYTHONPATH. Its files run in any environment, so they import no package."""
