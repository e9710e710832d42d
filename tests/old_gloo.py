"""In torch 2.8, gloo sums when it is asked to average, and so FSDP2's gradients on a CPU are too large."""

import inspect

import torch
import torch.distributed as dist


def mend_averaging():
    """Call it in every rank, after `init_process_group`."""
    mean = torch.empty(1)
    dist.reduce_scatter_tensor(mean, torch.ones(dist.get_world_size()), dist.ReduceOp.AVG)
    if mean != 1:
        dist.reduce_scatter_tensor, dist.all_reduce = map(_averaging, (dist.reduce_scatter_tensor, dist.all_reduce))


def _averaging(collective):
    def mended(*args, **kwargs):
        arguments = inspect.signature(collective).bind(*args, **kwargs).arguments
        if arguments.get("op") != dist.ReduceOp.AVG:
            return collective(**arguments)
        collective(**{**arguments, "op": dist.ReduceOp.SUM, "async_op": False})
        next(iter(arguments.values())).div_(dist.get_world_size(arguments.get("group")))
        return None

    return mended
