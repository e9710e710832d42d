import pytest

import moepatch
from moepatch.patching.gates import satisfies

DEFAULT_GROUPS = "experts", "router", "rms_norm", "rope", "mlp", "lora", "compat", "loss", "layer"


def in_force():
    environment = moepatch.status().to_dict()["environment"]
    return set(environment["groups"]), environment["backend"], environment["strict"]


def test_defaults():
    moepatch.apply()
    assert in_force() == (set(DEFAULT_GROUPS), "auto", False)


@pytest.mark.parametrize(
    "names",
    [
        ["rope", "rms_norm"],
        ("ROPE", " RMS_Norm "),
        {"rope,rms_norm"},
        "rope,rms_norm",
        " RoPE , RMSNorm, ",
        "rope; rms-norm",
        "rope rms_norm",
        "rope, rms norm",
        "'rope,rms_norm'\r",
        '["rope", "rms_norm"]',
    ],
    ids=repr,
)
def test_group_names_as_people_type_them(names, monkeypatch):
    expected = set(DEFAULT_GROUPS) - {"rope", "rms_norm"}
    moepatch.apply(disable=names)
    assert in_force()[0] == expected
    if isinstance(names, str):
        moepatch.revert()
        monkeypatch.setenv("MOEPATCH_DISABLE", names)
        moepatch.apply()
        assert in_force()[0] == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"enable": "rope,swiglu"}, "'swiglu'.*experts, router, rms_norm"),
        ({"disable": True}, "takes group names"),
        ({"disable": {"rope": False}}, "takes group names"),
        ({"disable": [1]}, "takes group names"),
        ({"enable": "rope", "disable": "mlp, rope"}, "rope cannot be both"),
        ({"backend": "cuda"}, "'cuda'.*auto, triton, npu, reference"),
        ({"strict": "maybe"}, "true or false"),
    ],
)
def test_bad_arguments_raise_and_change_nothing(options, message):
    before = moepatch.apply(disable="mlp").to_dict()
    with pytest.raises(moepatch.OptionError, match=message):
        moepatch.apply(**options)
    assert moepatch.status().to_dict() == before


@pytest.mark.parametrize("name", ["ENABLE", "DISABLE", "BACKEND", "STRICT", "GLUON"])
def test_a_bad_variable_is_named(name, monkeypatch):
    monkeypatch.setenv(f"MOEPATCH_{name}", "nonsense")
    with pytest.raises(moepatch.MoepatchError, match=f"MOEPATCH_{name}"):
        moepatch.apply()
    assert moepatch.status().to_dict()["patches"] == []


def test_an_argument_beats_the_current_value_which_beats_the_variable(monkeypatch):
    monkeypatch.setenv("MOEPATCH_BACKEND", ' "Reference"\r')
    monkeypatch.setenv("MOEPATCH_STRICT", "Yes")
    monkeypatch.setenv("MOEPATCH_ENABLE", "")
    moepatch.apply()
    assert in_force()[1:] == ("reference", True)
    moepatch.apply(backend="auto")
    moepatch.apply(strict=False)
    assert in_force()[1:] == ("auto", False)
    moepatch.revert()
    moepatch.apply()
    assert in_force()[1:] == ("reference", True)


def test_the_kill_switch_beats_arguments(monkeypatch):
    monkeypatch.setenv("MOEPATCH_DISABLE", "ALL")
    patches = moepatch.apply(enable="experts", disable="rope", strict=True).to_dict()["patches"]
    assert {(p["state"], p["reason"]) for p in patches} == {("skipped", "turned off by MOEPATCH_DISABLE=all")}


def test_one_group_alone_and_taking_back_a_disable():
    moepatch.apply(disable="all", enable="experts")
    assert in_force()[0] == {"experts"}
    moepatch.apply(disable="rope,mlp", enable=[])
    moepatch.apply(enable="rope")
    assert in_force()[0] == set(DEFAULT_GROUPS) - {"mlp"}


def test_a_later_all_covers_groups_that_were_named_before(monkeypatch):
    monkeypatch.setenv("MOEPATCH_ENABLE", "experts")
    with moepatch.patched(disable="all"):
        assert in_force()[0] == set()
    moepatch.apply(enable="router", disable="rope")
    with moepatch.patched(disable="all"):
        assert in_force()[0] == set()
    moepatch.apply(enable="all")
    assert in_force()[0] >= set(DEFAULT_GROUPS)


@pytest.mark.parametrize(
    ("version", "versions", "expected"),
    [
        ("4.100.0", ">=4.57", True),
        ("4.9.0", ">=4.57", False),
        ("5.0.0rc1", ">=5", True),
        ("5.0.0.dev0", "<5", False),
        ("5.13.0.dev0+g12ab", ">=5.13", True),
        ("5.12.1.post1", ">=5,<5.13", True),
        ("unknown", ">=5", False),
    ],
)
def test_versions_are_compared_as_versions(version, versions, expected):
    assert satisfies(version, versions) is expected
