"""Have cuDNN plan the backward's attention for a new length while the forward runs.

PyTorch keeps cuDNN's plans by thread, and a new shape needs three: the forward's, and on autograd's thread those of the
recomputation and of the backward. Each takes tens of milliseconds. That thread is idle during a forward, so it is given
one attention on zeros, whose result is thrown away. The model's own calls stay as they are.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moepatch.hf import recompute
from moepatch.hf.layer.parts import can_replay
from moepatch.ops.dispatch import product_dtype

_MOST_VALUES = 2**25
"""In q. With more, the extra attention would take much memory, and the plans are a small share of a step."""
_MOST_SHAPES = 2**14
_OPTIONS = ("scaling", "is_causal")
_CUDNN_NODE = "CudnnAttention"
_LAYOUT_NODES = ("Clone", "Transpose", "Reshape", "View", "UnsafeView")

_on_cudnn: dict[tuple[Any, ...], bool] = {}
"""By all of a call but its sizes: whether the last new shape ran on cuDNN. Fixed lengths therefore start no thread."""
_shapes: set[tuple[Any, ...]] = set()
_planning = threading.Lock()


def planning_ahead(attend: Callable[..., Any]) -> Callable[..., Any]:
    """Only for transformers' own SDPA. Another function may communicate, as under context parallelism."""
    code = getattr(attend, "__code__", None)
    if code is None or code.co_name != "sdpa_attention_forward" or recompute.phase() is not recompute.Phase.FORWARD:
        return attend
    is_stock = attend.__globals__["__name__"] == "transformers.integrations.sdpa_attention"
    if is_stock and F.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention:
        return functools.partial(_attend, attend)
    return attend


def _attend(attend: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if len(args) != 5 or any(type(tensor) is not Tensor or tensor.ndim != 4 for tensor in args[1:4]):
        return attend(*args, **options)
    module, q, k, v, mask = args
    dtype = product_dtype(q)
    kind = q.device, dtype, q.shape[1], q.shape[3], mask is None
    shape = kind, q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride()
    if shape in _shapes:
        return attend(*args, **options)
    if len(_shapes) >= _MOST_SHAPES:
        _shapes.clear()
    _shapes.add(shape)
    if _on_cudnn.get(kind) and _is_harmless(q, mask, options) and _planning.acquire(blocking=False):
        kept = {name: options[name] for name in _OPTIONS if name in options}
        # Another thread has no autocast, and in fp32 it would take another kernel and far more memory.
        cast = mask.to(dtype) if mask is not None and mask.is_floating_point() else mask
        _start(lambda *tensors: attend(module, *tensors, cast, **kept)[0], (q, k, v), dtype)
    results = attend(*args, **options)
    _on_cudnn[kind] = _ran_on_cudnn(results[0])
    return results


def _is_harmless(q: Tensor, mask: Any, options: dict[str, Any]) -> bool:
    """Dropout would draw random numbers, and a mask that needs a gradient belongs to the model's graph."""
    if options.get("dropout") or q.numel() > _MOST_VALUES or not can_replay(recompute.Phase.FORWARD):
        return False
    if mask is not None and (type(mask) is not Tensor or mask.requires_grad):
        return False
    return torch._C._is_multithreading_enabled() and not (q.is_cuda and torch.cuda.is_current_stream_capturing())


def _ran_on_cudnn(out: Tensor) -> bool:
    """Only changes of layout follow the attention."""
    node = out.grad_fn
    while node is not None and node.name().startswith(_LAYOUT_NODES):
        node = node.next_functions[0][0]
    return node is not None and _CUDNN_NODE in node.name()


def _start(attend: Callable[..., Tensor], tensors: tuple[Tensor, ...], dtype: torch.dtype) -> None:
    """On a thread of its own, since a call of `backward` waits. It gives up `_planning` when it ends."""
    layouts, device = [(t.shape, t.stride()) for t in tensors], tensors[0].device
    accelerator = torch.get_device_module(device.type)
    stream = accelerator.current_stream(device)

    def forward_and_backward(_: Tensor) -> None:
        zeros = [
            torch.empty_strided(shape, strides, dtype=dtype, device=device).zero_().requires_grad_()
            for shape, strides in layouts
        ]
        with torch.enable_grad():
            out = attend(*zeros)
        torch.autograd.grad(out, zeros, out.detach())

    def through_autograd() -> None:
        # After a failure, as for lack of memory, the real backward makes its plans itself.
        with contextlib.suppress(Exception):
            accelerator.set_device(device)  # a new thread starts on GPU 0, and every rank would make a context there
            with accelerator.stream(stream):
                leaf = torch.zeros((), device=device, requires_grad=True)
                leaf.register_hook(forward_and_backward)
                leaf.backward()
        _planning.release()

    with contextlib.suppress(RuntimeError):  # no thread can be started, so the lock stays taken
        threading.Thread(target=through_autograd, name="moepatch-attention-plans").start()
