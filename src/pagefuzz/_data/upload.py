import numpy as np
import torch
from torch import Tensor


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Does not wait for the device: on a GPU that workers share, each wait costs a time slice."""
    return torch.from_numpy(array).to(device, non_blocking=True)
