import json
import shutil

import pytest
import torch
import transformers

from moepatch.routing.report import Load, LoadReport
from tests.cli.terminal import terminal
from tests.cli.words import WORDS, word_tokenizer
from tests.tiny import tiny_model

TEXT = "café w1 w2\nw3 w4 w5 w1\n\nw19 w7 w7\n"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("heatmap")
    for name, settings in {"moe": {}, "dense": {"mlp_only_layers": [0, 1]}}.items():
        tiny_model(initializer_range=0.2, **settings).save_pretrained(root / name)
        word_tokenizer().save_pretrained(root / name)
    (root / "text.txt").write_text(TEXT, encoding="utf-8")
    return root


def test_it_counts_the_text_and_draws_it(cli, folders, tmp_path):
    command = ["heatmap", folders / "moe", "--text", folders / "text.txt", "--dtype", "fp32"]
    result = cli(*command, "-o", tmp_path / "heat.png", "--length", 5, "--tokens", 9, "--json")
    assert result.code == 0 and "first 9 tokens only" in result.err
    assert (tmp_path / "heat.png").read_bytes().startswith(b"\x89PNG")

    model = transformers.AutoModelForCausalLM.from_pretrained(folders / "moe")
    tokens = torch.tensor([WORDS.index(word) for word in TEXT.split()][:9])
    sequences = [torch.cat([torch.tensor([1]), part])[None] for part in tokens.split(4)]
    logits = torch.cat([model(sequence, output_router_logits=True).router_logits[-1] for sequence in sequences])
    tower = result.json["towers"]["model"]
    assert (result.json["version"], tower["layers"], tower["tokens"]) == (1, [1], [12])
    assert tower["counts"] == [logits.topk(2).indices.flatten().bincount(minlength=8).tolist()]

    result = cli(*command, "-o", tmp_path / "heat.SVG")
    assert result.out.startswith("11 tokens, top-2 of 8 experts") and "<svg" in (tmp_path / "heat.SVG").read_text()


def test_the_bar_counts_tokens(cli, folders, tmp_path):
    with terminal("stderr") as screen:
        result = cli(
            "heatmap", folders / "moe", "--text", folders / "text.txt", "--length", 5, "-o", tmp_path / "a.svg"
        )
    assert result.out.startswith("13 tokens") and "13/13 tokens" in screen.text


def test_a_data_set_counts_as_its_text_does(cli, folders, tmp_path):
    def counts(*words):
        result = cli("heatmap", folders / "moe", "-o", tmp_path / "heat.svg", "--json", "--text", *words)
        return result.json["towers"]["model"]["counts"], result.err

    (tmp_path / "rows").write_text("".join(json.dumps({"id": "w9", "body": line}) + "\n" for line in TEXT.split("\n")))
    plain, data = counts(folders / "text.txt"), counts(tmp_path / "rows", "--format", "JSONL", "--column", "body")
    assert plain[0] == data[0] and sum(plain[0][0]) == 2 * 11
    assert "as plain text" in plain[1] and "as jsonl" in data[1]


def test_another_models_tokenizer_is_named(cli, folders, tmp_path):
    folder = shutil.copytree(folders / "moe", tmp_path / "model")
    tiny_model(vocab_size=16).save_pretrained(folder)
    result = cli("heatmap", folder, "--text", folders / "text.txt", "-o", tmp_path / "heat.png")
    assert result.code == 2 and "gives the id 22, and the model has 16 tokens" in result.err


def test_names_in_the_picture_stay_text(tmp_path):
    load = Load((0,), 1, torch.tensor([[1, 2]]), torch.zeros(1, dtype=torch.int64))
    LoadReport({r"$\tower$": load}).heatmap("$\\run$ \udcff").savefig(tmp_path / "heat.svg")
    picture = (tmp_path / "heat.svg").read_text()
    assert r"$\tower$: top-1" in picture and r"$\run$ ?" in picture


@pytest.mark.parametrize(
    ("content", "rest", "words"),
    [
        (None, [], "No such file"),
        (b" \n", [], "holds no text"),
        (TEXT.encode("cp1252"), [], "--encoding"),
        (b"\x1f\x8b\x08\0", [], "is not utf-8 text"),
        (b"w1", ["--encoding", "klingon"], "not a text encoding"),
        (b"w1 w2\0", [], "is not utf-8 text"),
        (b"w1", ["--column", "body"], "name its --format"),
        (b"w1", ["-o", "heat.txt"], "ends in .png"),
        (b"w1", ["-o", "missing/heat.png"], "no writable folder"),
        (b"w1", [], "has no MoE layers"),
    ],
)
def test_bad_input_is_named(cli, folders, tmp_path, monkeypatch, content, rest, words):
    monkeypatch.chdir(tmp_path)
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    result = cli("heatmap", folders / "dense", "--text", "text", *rest)
    assert (result.code, result.out) == (2, "") and words in result.err
    assert not list(tmp_path.glob("heat*"))
