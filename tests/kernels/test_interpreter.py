"""The shortcuts that the tests take in Triton's interpreter change no result."""

import pytest

from tests import interpreter
from tests.kernels.harness import Layer, assert_same_bits
from tests.machine import GPU, HALF


@pytest.mark.skipif(GPU, reason="a GPU runs the kernels compiled")
def test_an_experts_layer_keeps_every_bit(monkeypatch):
    layer = Layer(19, 40, 24, 3, 2, HALF, "gpt_oss")
    quick, upstream = layer.run()
    assert interpreter.originals
    for original in interpreter.originals:
        monkeypatch.setattr(*original)
    assert_same_bits(quick, layer.run(upstream)[0])
