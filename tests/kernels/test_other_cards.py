"""The kernels build for each supported card and fit its shared memory. No GPU is needed."""

import json

import pytest
import torch
import triton

from moepatch.cuda import device
from moepatch.cuda.experts.plan import gluon_supports
from moepatch.measure.machine import describe_kernels
from moepatch.ops.activation import SWIGLU
from moepatch.ops.experts import ExpertsSpec, ProjectionSpec
from moepatch.patching.gates import satisfies
from tests.forks import Forks
from tests.kernels.cross_build import CASES

# The most that one block may use, in KiB, from the CUDA programming guide.
SHARED_MEMORY = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
# In plain kernels, "odd_width" and "gelu" have the masks of "odd_lora_fp16".
DISTINCT_CASES = [case for case in CASES if case not in ("odd_width", "gelu", "four_bits", "gpt_oss_autocast")]
# The row kernels and the epilogues are the same on every card, and sm86 has the least shared memory for them.
# sm89 gets its tiles. sm90 and sm100 have other tensor cores.
BUILDS = {
    80: ["plain", "odd_lora_fp16"],
    86: DISTINCT_CASES,
    89: ["plain", "eight_bits"],
    90: ["plain", "gpt_oss", "transposed_autocast", "fp32", "lora", "odd_lora_fp16", "own_code", "few_rows"],
    100: ["plain", "gpt_oss", "fp32", "odd_lora_fp16", "few_rows"],
    120: ["plain"],
}
PRODUCTS = {"_up_kernel", "_product_kernel", "_matrix_kernel"}
GLUON = {"_rows_kernel", "_sums_kernel"}
BUILDERS = Forks("torch", "triton", TRITON_INTERPRET=None, TRITON_DISABLE_LINE_INFO=1)  # line info only slows a build
L2_BYTES = 50 * 2**20
CLAIM_A_TILE = "atom.relaxed.gpu.global.inc.u32"


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_kernels_build_and_fit(capability):
    cases = BUILDS[capability]
    names = build_and_check(capability, *cases, MOEPATCH_GLUON=0)
    assert names >= {
        *PRODUCTS,
        "_place_kernel",
        *(("_rope_kernel", "_gated_activation_kernel", "_norm_rope_kernel") if "small_ops" in cases else ()),
    }
    assert not names & GLUON


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "tma"), [(100, True), (120, False)])
def test_the_wide_tiles_of_large_experts_fit_a_blackwell(capability, tma):
    assert "_product_kernel" in build_and_check(capability, "large", tma=tma)


@pytest.mark.slow
@pytest.mark.elsewhere(not device.has_known_gluon(), reason="needs a Triton that gets the Gluon kernels")
@pytest.mark.parametrize("case", ["transposed_autocast", "lora", "four_bits", "eight_bits"])
def test_the_gluon_kernels_alone_build_and_fit(case):
    """The cases have every epilogue, both dtypes and layouts, LoRA, the decoder, and tiles of only a few steps."""
    with_weight_grads = not case.endswith("_bits")
    assert build_and_check(90, case) & GLUON == (GLUON if with_weight_grads else {"_rows_kernel"})


@pytest.mark.slow
@pytest.mark.elsewhere(not device.has_known_gluon(), reason="needs a Triton that gets the Gluon kernels")
def test_the_gluon_kernels_alone_serve_gpt_oss_under_autocast():
    assert build_and_check(90, "gpt_oss_autocast") & (GLUON | PRODUCTS) == GLUON


@pytest.mark.slow
@pytest.mark.elsewhere(not satisfies(triton.__version__, "<3.7.1"), reason="needs a Triton that leaves the fence out")
@pytest.mark.parametrize("capability", [90, 100])
def test_the_plain_kernels_get_the_proxy_fence(capability):
    names = build_and_check(capability, "odd_lora_fp16", MOEPATCH_GLUON=0)
    assert names >= {*PRODUCTS, "_narrow_kernel", "_factor_grad_kernel"}


def build_and_check(capability, *cases, tma=True, **variables):
    output = BUILDERS.succeed("-m", "tests.kernels.cross_build", capability, *cases, **variables)
    kernels = [json.loads(line) for line in output.splitlines()]
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_MEMORY[capability] * 1024, kernel
        assert kernel["atomics"] == ([CLAIM_A_TILE] if kernel["kernel"] in GLUON else []), kernel
        assert kernel["barriers_left"] == 0, kernel  # a stale one is written back when processes take turns
        assert not kernel["unfenced_gathers"], kernel
        if kernel["kernel"] == "_few_rows_kernel":  # it must sum the depth in the order of the other 16-bit products
            assert kernel["mma"] and kernel["depth_runs"] in ([], [2]), kernel
        if kernel["kernel"] in PRODUCTS | GLUON:
            assert kernel["mma"], kernel
            assert kernel["tma"] == (tma and capability >= 90), kernel
        if kernel["kernel"] in PRODUCTS:
            assert kernel["stack"] == 0, kernel
        if kernel["kernel"] in GLUON and not cases[0].endswith("_bits"):  # the decoder takes the others' registers
            assert kernel["stack"] <= 128, kernel  # room for a few addresses, but not for a part of a tile
        if kernel["kernel"] == "_up_kernel":
            assert kernel["async_gathers"], kernel  # or else it loads each value by itself
    return {kernel["kernel"] for kernel in kernels}


@pytest.mark.parametrize(
    ("release", "known"), [("3.6.0", True), ("3.8.0+git1234", True), ("3.9.0", True), ("3.10.0.dev0", False)]
)
def test_gluon_runs_only_on_hopper_and_known_releases_and_doctor_says_so(release, known, monkeypatch):
    monkeypatch.setattr(triton, "__version__", release)
    monkeypatch.setattr(device, "INTERPRETED", False)
    assert [device.real_gpu(capability, 132, L2_BYTES).gluon for capability in (89, 90, 100)] == [False, known, False]
    assert (device.GLUON_RELEASES in describe_kernels(9)) != known
    assert ("with Gluon kernels" in describe_kernels(9)) == known


@pytest.mark.parametrize(
    ("release", "value", "gluon"),
    [("3.6.0", "0", False), ("3.6.0", ' "Off"\r', False), ("3.6.0", "", True), ("3.10.0", "1", False)],
)
def test_the_variable_turns_gluon_off_but_never_forces_it(release, value, gluon, monkeypatch):
    monkeypatch.setattr(triton, "__version__", release)
    monkeypatch.setattr(device, "INTERPRETED", False)
    monkeypatch.setenv("MOEPATCH_GLUON", value)
    assert gets_gluon(device.real_gpu(90, 132, L2_BYTES), 2048, 768, torch.bfloat16) == gluon
    assert ("with Gluon kernels" in describe_kernels(9)) == gluon


@pytest.mark.parametrize(
    ("hidden", "width", "itemsize", "gluon"),
    [
        (2048, 768, 2, True),
        (4096, 1536, 2, True),
        (2048, 768, 4, False),
        (2880, 2880, 2, True),
        (2048, 1440, 2, False),
    ],
)
def test_which_experts_get_gluon(hidden, width, itemsize, gluon):
    dtype = torch.bfloat16 if itemsize == 2 else torch.float32
    assert gets_gluon(device.Gpu(90, 132, L2_BYTES, gluon=True), hidden, width, dtype) == gluon


def gets_gluon(gpu, hidden, width, dtype):
    up, down = ProjectionSpec(hidden, 2 * width, False, False), ProjectionSpec(width, hidden, False, False)
    return gluon_supports(ExpertsSpec(8, up, down, SWIGLU, True, False, dtype), gpu)
