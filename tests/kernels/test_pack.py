import pytest
import torch
import torch.nn.functional as F

from moepatch.cuda.pack import pack
from tests.kernels.harness import assert_same_bits, differentiate, randn
from tests.machine import DTYPES, GPU

E, WIDTH = (128, 2048) if GPU else (5, 70)


def factors():
    """Each with the shape that it is padded to. The third has the strides of PEFT's stacked B."""
    return [
        (randn(3, WIDTH), (16, WIDTH)),
        (randn(WIDTH, 2 * 17)[:, ::2], (WIDTH, 32)),
        (randn(WIDTH, 5, E).permute(2, 0, 1), (E, WIDTH, 16)),
        (randn(E, 16, WIDTH).mT, (E, WIDTH, 16)),
        (randn(1, 1).expand(1, WIDTH), (16, WIDTH)),
        (randn(16 * WIDTH + 1)[1:].view(16, WIDTH), (16, WIDTH)),
    ]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_copies_and_gradients_have_pytorchs_bits(dtype, poisoned_memory):
    inputs, shapes = zip(*factors(), strict=True)

    def plain(*tensors):
        sizes = [
            [new - old for new, old in zip(shape, t.shape, strict=True)]
            for t, shape in zip(tensors, shapes, strict=True)
        ]
        return tuple(
            F.pad(t, [n for size in extra[::-1] for n in (0, size)]).to(dtype)
            for t, extra in zip(tensors, sizes, strict=True)
        )

    ours, upstream = differentiate(lambda *tensors: pack(tensors, shapes, dtype), inputs)
    assert_same_bits(ours, differentiate(plain, inputs, upstream)[0])
    assert all(result.is_contiguous() for result in ours[:6])
    assert ours[6 + 2].stride() == inputs[2].stride()


def test_a_frozen_or_unused_factor_gets_no_gradient():
    a, b, c = randn(3, 8).requires_grad_(), randn(8, 3), randn(3, 8).requires_grad_()
    results = pack([a, b, c], [(16, 8), (8, 16), (16, 8)], torch.float32)
    assert [result.requires_grad for result in results] == [True, False, True]
    results[0].sum().backward()
    assert a.grad.eq(1).all() and c.grad is None
