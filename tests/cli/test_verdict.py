import pytest

from moepatch.cli.verdict import verdict


def result(what, tokens, stock, patched):
    sides = {side: ms and {"ms": ms} for side, ms in (("stock", stock), ("patched", patched))}
    return {"what": what, "tokens": tokens, **sides, "speedup": stock / patched if stock and patched else None}


@pytest.mark.parametrize(
    ("rows", "ending"),
    [
        ([("layer", 1024, 3, 2), ("step", 4096, 9, 3), ("step", 8192, None, 5)], "compared: 1.50x to 3.00x."),
        ([("job", 1024, 3, 2)], "is faster than stock at every size that was compared: 1.50x."),
        (
            [("layer", 1024, 4, 5), ("layer", 4096, 3, 2)],
            "1024 tokens (0.80x). For such sizes, set MOEPATCH_DISABLE=experts.",
        ),
        ([("layer", 4096, 4, 5), ("step", 4096, 4, 5)], "MOEPATCH_DISABLE=experts."),
        (
            [("layer", 4096, 3, 2), ("step", 4096, 4, 5)],
            "step at 4096 tokens (0.80x). For such sizes, set MOEPATCH_DISABLE=all.",
        ),
        ([("job", 4096, 4, None)], "(out of memory). For such sizes, set MOEPATCH_DISABLE=all."),
        ([("job", 4096, None, 3), ("job", 8192, None, None)], "no speeds can be compared."),
    ],
)
def test_one_line_says_whether_the_card_gains(rows, ending):
    line = verdict([result(*row) for row in rows], "NVIDIA A100")
    assert line.startswith("On NVIDIA A100, ") and line.endswith(ending) and "\n" not in line
