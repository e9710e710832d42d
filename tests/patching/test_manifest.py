"""The manifest by itself, on a module that the test writes."""

import functools
import importlib
import sys

import pytest

from moepatch import MoepatchWarning, PatchError
from moepatch.patching.changes import BodyChange, MethodChange
from moepatch.patching.gates import BackendInstalled, Refusal, Requires
from moepatch.patching.manifest import Manifest
from moepatch.patching.options import Options
from moepatch.patching.patch import Patch, PatchSet

SOURCE = """
__version__ = "2.0.0rc1"
class A:
    def run(self): return "stock"
class B:
    def run(self): return "stock"
def function(x=1, *, y=2): return "stock", x, y
"""


def make(module, attribute, site):
    def factory(original):
        return functools.wraps(original)(lambda *a, **k: "patched" if site.enabled else original(*a, **k))

    name, _, method = attribute.partition(".")
    return (
        MethodChange(module, name, getattr(module, name), method, factory)
        if method
        else BodyChange(module, name, factory)
    )


def refuse(*_):
    return Refusal("it is odd", "Fix it.")


def crash(*_):
    raise KeyError("oops")


@pytest.fixture
def build(tmp_path, monkeypatch):
    (tmp_path / "toy.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    manifests = []

    def build(second=make, gates=()):
        patches = (
            Patch("experts", "toy", "A.run", make),
            Patch("router", "toy", "B.run", second, gates),
            Patch("rope", "toy", "function", make),
        )
        manifests.append(Manifest([PatchSet((BackendInstalled(),), patches)]))
        return manifests[-1]

    yield build
    for manifest in manifests:
        manifest.configure(None)
    sys.modules.pop("toy", None)


def states(manifest):
    return [(status.group, status.state) for status in manifest.statuses()]


def test_pending_until_the_import_and_nothing_left_after_revert(build):
    manifest = build()
    manifest.configure(Options())
    assert "toy" not in sys.modules
    assert {state for _, state in states(manifest)} == {"pending"}
    toy = importlib.import_module("toy")
    assert (toy.A().run(), toy.function()) == ("patched", "patched")
    manifest.configure(None)
    assert (toy.A().run(), toy.function(), vars(toy.function)) == ("stock", ("stock", 1, 2), {})
    assert manifest._watcher not in sys.meta_path


def test_an_import_after_revert_is_left_alone(build):
    manifest = build()
    manifest.configure(Options())
    importlib.util.find_spec("toy")  # arms the hook, which cannot be removed
    manifest.configure(None)
    assert not hasattr(importlib.import_module("toy").A.run, "__wrapped__")


def test_order_of_application_and_of_reversal(build, monkeypatch):
    importlib.import_module("toy")
    manifest, undone, undo = build(), [], MethodChange.undo
    monkeypatch.setattr(MethodChange, "undo", lambda self: undone.append(self.owner.__name__) or undo(self))
    manifest.configure(Options(disable=frozenset({"experts"})))
    manifest.configure(Options())
    assert [group for group, _ in states(manifest)] == ["router", "rope", "experts"]
    manifest.configure(None)
    assert undone == ["A", "B"]


@pytest.mark.parametrize(("second", "reason"), [(refuse, "it is odd"), (crash, "oops")])
def test_one_bad_target_is_skipped_aloud_and_once(build, second, reason):
    manifest = build(second)
    manifest.configure(Options())
    with pytest.warns(MoepatchWarning, match=f"toy.B.run.*{reason}"):
        importlib.import_module("toy")
    manifest.configure(Options())
    assert states(manifest) == [("experts", "active"), ("rope", "active"), ("router", "skipped")]


def test_strict_rolls_back_to_the_earlier_state(build):
    toy, manifest = importlib.import_module("toy"), build(refuse)
    earlier = Options(disable=frozenset({"experts", "router"}))
    manifest.configure(earlier)
    original, before = toy.A.run, manifest.statuses()
    with pytest.raises(PatchError, match="it is odd"):
        manifest.configure(Options(strict=True, disable=frozenset({"rope"})))
    assert toy.A.run is original
    assert toy.function() == "patched"
    assert (manifest.options, manifest.statuses()) == (earlier, before)


def test_an_interrupt_rolls_back(build):
    def interrupt(*_):
        raise KeyboardInterrupt

    toy = importlib.import_module("toy")
    original = toy.A.run
    with pytest.raises(KeyboardInterrupt):
        build(interrupt).configure(Options())
    assert toy.A.run is original


def test_strict_fails_the_import_every_time(build):
    manifest = build(refuse)
    manifest.configure(Options(strict=True))
    for _ in range(2):
        with pytest.raises(PatchError):
            importlib.import_module("toy")
    manifest.configure(Options(strict=True, disable=frozenset({"router"})))
    assert importlib.import_module("toy").A().run() == "patched"


def test_a_version_gate_is_no_error(build):
    toy, manifest = importlib.import_module("toy"), build(gates=(Requires("toy", "<2"),))
    manifest.configure(Options(strict=True))
    assert toy.B().run() == "stock"
    assert manifest.statuses()[-1].reason == "needs toy<2, found 2.0.0rc1"


@pytest.mark.skipif(importlib.util.find_spec("torch_npu") is not None, reason="torch_npu is installed")
def test_a_backend_without_its_library_takes_the_patches_off(build):
    toy, manifest = importlib.import_module("toy"), build()
    manifest.configure(Options())
    with pytest.warns(MoepatchWarning, match="backend npu needs torch_npu"):
        manifest.configure(Options(backend="npu"))
    assert toy.A().run() == "stock"
    assert {state for _, state in states(manifest)} == {"skipped"}


def test_a_reload_displaces_the_patches_until_the_next_apply(build):
    toy, manifest = importlib.import_module("toy"), build()
    manifest.configure(Options())
    importlib.reload(toy)
    assert {state for _, state in states(manifest)} == {"displaced"}
    manifest.configure(Options())
    assert (toy.A().run(), toy.function()) == ("patched", "patched")
