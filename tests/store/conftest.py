import os

# These tests build models in this process, and not in the reader's child, which sets this itself.
os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0")
