import os

# Before torch and numpy load: the tests run a process per core, and their products are too small to share.
os.environ.setdefault("OMP_NUM_THREADS", "1")
