"""See which tensors a piece of code makes."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from moepatch.ops.modes import LetsKernelsRun


class Shapes(TorchDispatchMode, LetsKernelsRun):
    """The shapes of all float results that are not views."""

    def __init__(self):
        super().__init__()
        self.made = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        # Triton's interpreter makes a tensor over the storage of each argument.
        new = not function.is_view and "set_" not in str(function)
        if new and isinstance(result, torch.Tensor) and result.is_floating_point():
            self.made.add(result.shape)
        return result
