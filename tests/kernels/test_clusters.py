"""The placeholders in the PTX of programs that work in pairs."""

import pytest

from moepatch.cuda.clusters import in_pairs
from moepatch.errors import KernelError

ARRIVE = "\t@%p7 mbarrier.arrive.shared::cta.b64 _, [%r12];"
AGAIN = "\t@LAST_GUARD use LAST_BARRIER;"
LOAD = "\t@%p1 cp.async.bulk.tensor.2d.shared::{}.global.mbarrier::complete_tx::bytes{} [%r1], [%rd2, %r3], [%r5]{};"
OWN_LOAD, SHARED_LOAD = LOAD.format("cta", "", ""), LOAD.format("cluster", ".multicast::cluster", ", 3")


def completed(*lines):
    return list(filter(None, in_pairs("\n".join(lines)).splitlines()))


def test_only_the_marked_loads_go_to_both_programs_and_the_last_arrival_is_named():
    earlier = ARRIVE.replace("7", "8").replace("12", "13")
    given = [".reqntid 384", earlier, ARRIVE, AGAIN, "MULTICAST_BEGIN;", OWN_LOAD, OWN_LOAD, "MULTICAST_END;", OWN_LOAD]
    header = [".reqntid 384", ".explicitcluster", ".reqnctapercluster 2, 1, 1"]
    assert completed(*given) == [*header, earlier, ARRIVE, "\t@%p7 use %r12;", SHARED_LOAD, SHARED_LOAD, OWN_LOAD]


def test_other_kernels_are_left_alone():
    assert completed(".reqntid 128", ARRIVE, OWN_LOAD) == [".reqntid 128", ARRIVE, OWN_LOAD]


@pytest.mark.parametrize(
    "lines",
    [
        [AGAIN],
        [ARRIVE, "$L__BB0_3:", AGAIN],
        [ARRIVE, "\t@%p2 bra \t$L__BB0_9;", AGAIN],
        [ARRIVE, "\tmbarrier.arrive.shared::cta.b64 _, [%r12+8];", AGAIN],
        [ARRIVE, AGAIN, "MULTICAST_BEGIN;", "MULTICAST_END;"],
        [ARRIVE, AGAIN, "MULTICAST_BEGIN;", OWN_LOAD, "$L__BB0_3:", OWN_LOAD, "MULTICAST_END;"],
        [ARRIVE, AGAIN, "MULTICAST_BEGIN;", LOAD.format("cta", ".L2::cache_hint", ", %rd9"), "MULTICAST_END;"],
    ],
)
def test_code_that_is_not_as_expected_is_an_error(lines):
    with pytest.raises(KernelError, match="MOEPATCH_GLUON=0"):
        completed(*lines)
