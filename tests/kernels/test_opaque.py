"""The launchers under PyTorch's machinery for compiling, recomputing and offloading."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.forks import WARM
from tests.kernels.harness import Layer, assert_same_bits, new_site
from tests.machine import GPU, HALF, ROOT

SHAPE = (256, 256, 4, 2) if GPU else (64, 48, 4, 2)


def test_selective_checkpointing_whose_recomputation_is_a_threads_first_call():
    """On a GPU the backward has a thread of its own."""
    layer = Layer(37, *SHAPE, HALF)
    (_, *expected), upstream = layer.run()
    leaves, site = [tensor.requires_grad_() for tensor in layer.inputs], new_site()
    policy = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    out = checkpoint(partial(layer.op, site), *leaves, use_reentrant=False, context_fn=policy)
    with ThreadPoolExecutor(1) as thread:
        assert_same_bits(thread.submit(torch.autograd.grad, out, leaves, upstream).result(), expected)
    assert site.calls == {"triton": 2}


@pytest.mark.parametrize("ranks", [(0, 0), (3, 16)], ids=["full", "lora"])
def test_saved_tensors_that_come_back_from_a_flat_buffer(ranks):
    def off_the_boundary(tensor):
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)

    layer = Layer(37, *SHAPE, HALF, ranks=ranks)
    expected, upstream = layer.run()
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, off_the_boundary):
        assert_same_bits(layer.run(upstream)[0], expected)


@pytest.mark.slow
def test_inductors_cache_from_a_release_that_saved_other_shapes(tmp_path):
    older = """
import moepatch
moepatch.version.__version__ = "0.0.1"
from moepatch.cuda.experts import passes, sort
usual = sort.empty_order
def empty_order(ids, experts, routed=None):
    return usual(ids, experts, routed)._replace(first_row=ids.new_empty(experts + 9, dtype=torch.int32))
passes.empty_order = sort.empty_order = empty_order
"""
    step = """
from tests.kernels.harness import Layer, assert_same_bits, differentiate, new_site
layer, site = Layer(8, 64, 64, 4, 2, torch.float32), new_site()
expected, upstream = layer.run()
compiled = torch.compile(lambda *tensors: layer.op(site, *tensors), fullgraph=True)
assert_same_bits(differentiate(compiled, layer.inputs, upstream)[0], expected)
"""
    for script in (older + step, step):
        WARM.succeed("-c", "import torch" + script, cwd=ROOT, TORCHINDUCTOR_CACHE_DIR=tmp_path)
        assert any((tmp_path / "fxgraph").iterdir())
