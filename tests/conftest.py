import os

# In-process tests run tiny tensors, often beside other workers, where threads only get in the way.
os.environ.setdefault("OMP_NUM_THREADS", "1")
