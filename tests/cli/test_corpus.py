"""What `heatmap --text` reads from a file, and the tokens that it makes of it."""

import csv
import io
import itertools
import json
import random
import subprocess
import sys
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
import transformers

from moepatch import OptionError
from moepatch.cli import corpus, rows, tokens
from tests.cli.words import WORDS, word_tokenizer
from tests.machine import environment

LINES = ["café, crème; thé", 'she said "go"', "two\nlines", "text"]
TEXT = "\n".join(LINES)
ROWS = [{"id": number, "text": line} for number, line in enumerate(LINES)]
CHAT = [{"role": "user", "content": "w1 w2"}, {"role": "assistant", "content": "w3"}]


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def table(header=("id", "text"), records=ROWS, **dialect):
    out = io.StringIO()
    csv.writer(out, lineterminator="\n", **dialect).writerows([header, *(record.values() for record in records)])
    return out.getvalue()


def parquet(records, **settings):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), out, **settings)
    return out.getvalue()


@pytest.fixture
def read(tmp_path):
    def call(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return corpus.read(str(tmp_path / name), corpus.format_of(name), **options)

    return call


FILES = {"a.txt": TEXT, "a.jsonl": jsonl(ROWS), "a.json": json.dumps(ROWS, ensure_ascii=False), "a.CSV": table()}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"], ids=repr)
def test_files_as_editors_save_them(read, name, newline):
    marked = [(name, "\ufeff", None) for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")]
    for encoding, mark, named in [("utf-8", "", None), ("cp1252", "", "cp1252"), ("utf-8", "\ufeff", "UTF8"), *marked]:
        content = (mark + FILES[name].replace("\n", newline)).encode(encoding)
        assert "".join(read(name, content, encoding=named)) == TEXT, encoding


ALONE = [{"text": line} for line in LINES]
SAME_TEXT = {
    "rows.parquet": parquet([{"id": 0, "text": None}, *ROWS], row_group_size=2),
    "lines.json": jsonl(ROWS),
    "strings.json": json.dumps(LINES, indent=2),
    "columns.json": json.dumps({"text": LINES}),
    "pandas.json": json.dumps({"text": dict(enumerate(LINES))}),
    "gaps.ndjson": jsonl([{"id": 0}, {"text": float("nan")}, ROWS[0], {"text": " "}]) + "\n\ufeff" + jsonl(ROWS[1:]),
    "semicolons.csv": "sep=;\n" + table(delimiter=";"),
    "tabs.tsv": table(delimiter="\t"),
    "title.csv": "My export,\n,\n" + table(("ID", " Text ")) + ",\n\n",
    "padded.csv": "id, text\n" + "".join('0, "{}"\n'.format(line.replace('"', '""')) for line in LINES),
    "joined.csv": table(records=ROWS[:2]) + table(records=ROWS[2:]),
    "one_column.csv": "My export\n\n" + table(["Text"], ALONE, delimiter="\t"),
    "says_text.csv": table(["text"], ALONE),
}


@pytest.mark.parametrize("name", SAME_TEXT)
def test_every_layout_gives_the_same_text(read, name):
    assert "".join(read(name, SAME_TEXT[name])) == TEXT


def test_a_named_column_comes_before_text(read):
    records = [{"text": "no", "Body": line} for line in LINES]
    files = {"a.jsonl": jsonl(records), "a.json": json.dumps(records), "a.parquet": parquet(records)}
    for name, content in {**files, "a.csv": table(("text", "Body"), records)}.items():
        assert "".join(read(name, content, column="body")) == TEXT, name


PARTS = [{"role": " User", "content": [{"type": "image"}, {"type": "text", "text": "w1 w2"}]}, CHAT[1]]
CHATS = {
    "a.jsonl": jsonl([{"text": None, "messages": CHAT}]),
    "a.parquet": parquet([{"messages": CHAT}]),
    "a.csv": table(("id", "messages"), [{"id": 0, "messages": json.dumps(CHAT)}]),
    "parts.json": json.dumps([{"messages": PARTS}]),
    "sharegpt.jsonl": jsonl([{"messages": [{"from": "human", "value": "w1 w2"}, {"from": "gpt", "value": "w3"}]}]),
}
TEMPLATE = "[start]{% for m in messages %} {{ {'user': 'w8 ', 'assistant': 'w9 '}[m.role] + m.content }}{% endfor %}"


@pytest.mark.parametrize("name", CHATS)
@pytest.mark.parametrize(
    ("template", "words"), [(None, "w1 w2 w3"), (TEMPLATE, "w8 w1 w2 w9 w3")], ids=["bare", "chat"]
)
def test_a_chat_goes_through_the_template_if_there_is_one(read, name, template, words):
    ids, more = tokens.first_tokens(word_tokenizer(chat_template=template), read(name, CHATS[name]), 99)
    assert (" ".join(WORDS[i] for i in ids), more) == (words, False)


@pytest.mark.parametrize(
    ("template", "message"),
    [("{{ raise_exception('Roles must alternate') }}", "begins 'w1': Roles must"), ("w2", "with the role 'narrator'")],
)
def test_a_chat_that_the_template_cannot_hold(template, message):
    with pytest.raises(OptionError, match=message):
        tokens.first_tokens(word_tokenizer(chat_template=template), [[{"role": "narrator", "content": "w1"}]], 9)


BAD = [
    ("a.jsonl", '{"text": "a"}\n\n{"text": "b', "line 3 is not JSON"),
    ("a.jsonl", json.dumps(ROWS, indent=1), "give --format json"),
    ("a.jsonl", "[" * 10**5, "line 1 is not JSON"),
    ("a.jsonl", jsonl([{"prompt": "a", "answer": "b"}]), "only 'prompt', 'answer'; name one with --column"),
    ("a.jsonl", jsonl([{"text": "a"}, {"text": [1, 2]}]), "line 2: column 'text' holds neither text nor chat: found 1"),
    ("a.jsonl", jsonl([{"messages": [{"role": "user", "body": "a"}]}]), "no `content`, only 'role', 'body'"),
    ("a.json", json.dumps(ROWS)[:-9], "row 4 is not JSON"),
    ("a.json", "[" * 10**5, "deeper than the limit of 100 levels"),
    ("a.json", r'["\udc00"]', "half of a surrogate pair"),
    ("a.json", '["café"]'.encode("cp1252"), "is not utf-8 text"),
    ("a.json", "[]", "holds no text"),
    ("a.csv", "id;kind;body\n1;text;a\n", "only 'id', 'kind', 'body'"),
    ("a.csv", "id,text\n1,a\n2,b, c\n", "line 3 has more cells than the header"),
    ("a.csv", 'id,text\n1,"a\n2,b\n', "the row at line 2 has a stray or unclosed quote"),
    ("a.csv", "text,text\na,b\n", "2 columns are named 'text'"),
    ("a.csv", "id,messages\n1,[{'role': 'user'}]\n", "line 2: column 'messages' holds neither"),
    ("a.csv", table().encode("cp1252"), "name its --encoding"),
    ("a.csv", "id,text\n", "holds no text"),
    ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "as parquet: Parquet magic bytes not found"),
    ("a.parquet", parquet([{"body": "a"}]), "only 'body'"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD, ids=[message for *_, message in BAD])
def test_bad_data_is_named_in_one_line(read, name, content, message):
    with pytest.raises(OptionError) as caught:
        list(read(name, content))
    assert message in str(caught.value) and name in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.parametrize(("name", "module"), [("a.json", "ijson"), ("a.parquet", "pyarrow")])
def test_a_missing_library_is_named(read, name, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(OptionError, match=rf"needs {module}: pip install 'moepatch\[plots\]'"):
        read(name, "[]")


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_the_limit_is_for_a_row_and_not_for_the_file(read, name, monkeypatch):
    def content(size):
        records = [{"id": 0, "text": "a" * size}] * 4
        return table(records=records) if name == "a.csv" else jsonl(records)

    monkeypatch.setattr(rows, "MOST_CHARACTERS", 400_000)
    assert len("".join(read(name, content(200_000)))) == 800_003
    with pytest.raises(OptionError, match="a row is longer than the limit of 400,000 characters"):
        read(name, content(400_000))


@pytest.mark.parametrize("name", ["one_line.txt", "a.jsonl", "a.json", "a.csv", "a.parquet"])
def test_memory_follows_the_tokens_and_not_the_file(tmp_path, name):
    records = [{"id": number, "text": "w1 w2 " * 500} for number in range(3000)]
    writers = {
        "one_line.txt": lambda: b"w1 w2 " * 1_500_000,
        "a.jsonl": lambda: jsonl(records).encode(),
        "a.json": lambda: json.dumps(records).encode(),
        "a.csv": lambda: table(records=records).encode(),
        "a.parquet": lambda: parquet(records, compression="none", use_dictionary=False, write_batch_size=16),
    }
    (tmp_path / name).write_bytes(writers[name]())
    tokenizer = word_tokenizer()
    tracemalloc.start()
    try:
        ids, more = tokens.first_tokens(tokenizer, corpus.read(str(tmp_path / name), corpus.format_of(name)), 8000)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (list(ids), more) == ([WORDS.index("w1"), WORDS.index("w2")] * 4000, True)
    assert peak < (tmp_path / name).stat().st_size / 2


def test_standard_input_need_not_end():
    code = "from moepatch.cli import corpus; print(ascii(next(corpus.read('-', 'jsonl'))))"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], env=environment(), **pipes) as child:
        child.stdin.write(jsonl(ROWS).encode("utf-16"))
        child.stdin.flush()
        assert child.stdout.readline().decode().strip() == ascii(LINES[0])


@pytest.mark.parametrize("splitter", ["ByteLevel", "Metaspace"])
def test_windows_give_the_tokens_of_the_whole_text(splitter, monkeypatch):
    words = ["the ", "router", "'s ", "\n", "\n\n", "    ", "专家", "。", ", ", "12", "3", " "]
    text = "".join(random.Random(0).choices(words, k=5000))
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = getattr(tokenizers.pre_tokenizers, splitter)()  # they put a space before their input
    core.train_from_iterator([text], tokenizers.trainers.BpeTrainer(vocab_size=300, show_progress=False))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    monkeypatch.setattr(tokens, "_WINDOW", 200)
    whole = tokenizer.encode(text)
    pieces = [text[at : at + 333] for at in range(0, len(text), 333)]
    ids, more = tokens.first_tokens(tokenizer, pieces, len(whole))
    assert (list(ids), more) == (whole, False)
    assert list(tokens.first_tokens(tokenizer, itertools.cycle(pieces), 700)[0]) == whole[:700]


def test_half_an_emoji_is_one_unknown_character(read):
    ids, _ = tokens.first_tokens(word_tokenizer(), read("a.jsonl", r'{"text": "w1 \ud83d w2 \udc00"}'), 9)
    assert [WORDS[i] for i in ids] == ["w1", "[unknown]", "w2", "[unknown]"]
