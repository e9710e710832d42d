"""The kernels build for each supported card and fit its shared memory. No GPU is needed."""

import json

import pytest

from tests.machine import succeed

# The most that one block may use, in KiB, from the CUDA programming guide.
SHARED_MEMORY = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
PRODUCTS = {"_up_kernel", "_product_kernel", "_matrix_kernel"}


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_kernels_build_and_fit(capability):
    output = succeed("-m", "tests.kernels.cross_build", capability, TRITON_INTERPRET=None, timeout=1200)
    kernels = [json.loads(line) for line in output.splitlines()]
    assert {kernel["kernel"] for kernel in kernels} >= {*PRODUCTS, "_place_kernel", "_rope_kernel", "_swiglu_kernel"}
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_MEMORY[capability] * 1024, kernel
        assert not kernel["atomic"], kernel
        if kernel["kernel"] in PRODUCTS:
            assert kernel["mma"], kernel
            assert kernel["tma"] == (capability == 90), kernel
