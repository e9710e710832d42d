import pytest
import tokenizers
import torch
import transformers

from moepatch.cli import arguments
from tests.tiny import tiny_model

WORDS = ["[unknown]", "[start]", "café", *(f"w{i}" for i in range(20))]
TEXT = "café w1 w2\nw3 w4 w5 w1\n\nw19 w7 w7\n"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("heatmap")
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, WORDS[0]))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    core.post_processor = tokenizers.processors.TemplateProcessing("[start] $A", special_tokens=[("[start]", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="[start]")
    for name, settings in {"moe": {}, "dense": {"mlp_only_layers": [0, 1]}}.items():
        tiny_model(initializer_range=0.2, **settings).save_pretrained(root / name)
        tokenizer.save_pretrained(root / name)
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


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_as_editors_save_it(tmp_path, newline):
    path = tmp_path / "text"
    marked = [(name, "\ufeff", None) for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le")]
    for encoding, mark, named in [("utf-8", "", None), ("cp1252", "", "cp1252"), ("utf-8", "\ufeff", "UTF8"), *marked]:
        path.write_bytes((mark + TEXT.replace("\n", newline)).encode(encoding))
        assert arguments.read_text(str(path), named, 1000) == TEXT


@pytest.mark.parametrize(
    ("content", "rest", "words"),
    [
        (None, [], "No such file"),
        (b" \n", [], "holds no text"),
        (TEXT.encode("cp1252"), [], "--encoding"),
        (b"w\0001\0", [], "is not utf-8 text"),
        (b"w1", ["--encoding", "klingon"], "not a text encoding"),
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
