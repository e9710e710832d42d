"""The callback under a real `Trainer`, and the same logs from a plain loop."""

import json
import sys

import pytest
import transformers

import moepatch
from moepatch.routing import LoadCallback, LoadMonitor
from tests.machine import succeed
from tests.models.zoo import text_batch
from tests.routing.harness import build, traces, two_layers
from tests.trainers.harness import need, training_arguments


def train(folder, *callbacks, model=None, **settings):
    batch = text_batch()
    rows = [{key: value[row].cpu() for key, value in batch.items()} for row in (0, 1)]
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, **settings}
    arguments = transformers.TrainingArguments(**training_arguments(folder, **settings))
    model = model or two_layers("reentrant")[0]
    trainer = transformers.Trainer(
        model, arguments, train_dataset=rows * 4, eval_dataset=rows[:1], callbacks=[*callbacks]
    )
    trainer.train()
    return trainer


def report():
    model, batch = two_layers()
    with LoadMonitor(model) as monitor:
        model(**batch)
    return monitor.read()


def test_the_callback_writes_files_and_tensorboard_events(tmp_path):
    events = need("tensorboard.backend.event_processing.event_accumulator")
    model = two_layers("reentrant")[0]
    model(**text_batch())
    before = traces(model)
    settings = {"max_steps": 4, "eval_strategy": "steps", "eval_steps": 3}
    train(tmp_path, LoadCallback(3, to="Files, tensorboard"), model=model, **settings)
    assert [hooks[:2] for hooks in traces(model)] == [hooks[:2] for hooks in before]

    folder = tmp_path / "routing"
    saved = {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}
    tokens = {name: data["towers"]["model"]["tokens"][0] for name, data in saved.items()}
    assert tokens["routing-00000003"] + tokens["routing-00000004"] == 4 * 12 and tokens["routing-00000004"] <= 14
    assert tokens["routing_eval-00000003"] == 7
    assert (saved["routing-00000003"]["version"], saved["routing-00000003"]["step"]) == (1, 3)
    assert all((folder / f"{name}.png").read_bytes().startswith(b"\x89PNG") for name in saved)

    board = events.EventAccumulator(str(folder)).Reload()
    logged = {event.step: event.value for event in board.Scalars("routing/tokens")}
    assert logged == {3: tokens["routing-00000003"], 4: tokens["routing-00000004"]}
    entropy = saved["routing-00000003"]["towers"]["model"]["entropy"][1]
    assert board.Scalars("routing/entropy/layer_1")[0].value == pytest.approx(entropy)
    assert [image.step for image in board.Images("routing/heatmap")] == [3, 4]


def with_wandb(folder):
    import wandb

    run = wandb.init(dir=folder, project="routing")
    report().log(run, 0, prefix="loop")
    train(folder, LoadCallback(2), report_to="wandb")
    run.log({})
    summary = dict(run.summary)
    assert (summary["loop/tokens"], summary["train/global_step"]) == (12, 2)
    assert 20 <= summary["routing/tokens"] <= 28 and 0 < summary["routing/entropy/layer_0"] <= 1
    run.finish()


@pytest.mark.slow
def test_weights_and_biases_offline(tmp_path):
    need("wandb")
    private = dict.fromkeys(("HOME", "WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"), tmp_path)
    code = f"from {__name__} import with_wandb; with_wandb({str(tmp_path)!r})"
    succeed("-c", code, WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", timeout=200, **private)
    assert sorted(path.parent.name for path in tmp_path.glob("wandb/offline-*/**/heatmap*.png")) == ["loop", "routing"]
    assert not (tmp_path / "routing").exists()


def test_without_matplotlib_the_numbers_are_still_logged(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.warns(moepatch.MoepatchWarning, match=r"moepatch\[plots\]"):
        report().log(tmp_path / "new", 7)
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["routing-00000007.json"]
    with pytest.raises(moepatch.OptionError, match=r"moepatch\[plots\]"):
        report().heatmap()


def test_a_dense_model_logs_nothing(tmp_path):
    with pytest.warns(moepatch.MoepatchWarning, match="no MoE layers"):
        train(tmp_path, LoadCallback(1), model=build("qwen3")[0], max_steps=1)
    assert not list(tmp_path.glob("routing/*"))


def test_bad_arguments_are_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    (tmp_path / "file").touch()
    for call, words in [
        (lambda: LoadCallback(0), "every must be"),
        (lambda: LoadCallback(0.1), "every must be"),
        (lambda: LoadCallback(to="mlflow"), "wandb, tensorboard or files"),
        (lambda: LoadCallback(to="wandb"), r"moepatch\[wandb\]"),
        (lambda: LoadCallback(group=0), "group must be"),
        (lambda: train(tmp_path, LoadCallback(folder=tmp_path / "file")), "cannot make the folder"),
        (lambda: report().log(None, 1), "cannot log to None"),
        (lambda: report().log("tensorboard", 1), "logger itself"),
        (lambda: report().log(tmp_path, -1), "step must be"),
    ]:
        with pytest.raises(moepatch.OptionError, match=words):
            call()
