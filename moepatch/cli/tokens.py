"""Turn text into token ids, a window at a time: a tokenizer takes hundreds of bytes for each character it is given."""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from moepatch.cli.corpus import Chat, Piece
from moepatch.errors import OptionError
from moepatch.measure.failures import blamed

_WINDOW = 2**14
_CONTEXT = 64
_ROLES = ("system", "developer", "user", "assistant", "tool")
_TO_LAST_WORD, _TO_LAST_LINE = re.compile(r"(?s).*\S(?= \S)"), re.compile(r"(?s).*\S\n(?=\w)")
"""They end where tokenizers part words anyway, so that the windows give the tokens of the whole text."""
_SURROGATE = re.compile("[\ud800-\udfff]")
"""JSON can hold half of an emoji, which tokenizers refuse."""


@dataclass(frozen=True)
class Sequences:
    """`ids` in runs of `stride`, each after `start`."""

    start: list[int]
    ids: array[int]
    stride: int

    def __iter__(self) -> Iterator[list[int]]:
        return ([*self.start, *self.ids[at : at + self.stride]] for at in range(0, len(self.ids), self.stride))

    @property
    def total(self) -> int:
        return len(self.ids) + len(self.start) * -(-len(self.ids) // self.stride)


def load_tokenizer(source: str) -> Any:
    import transformers

    with blamed(f"cannot load the tokenizer of {source!r}"):
        return transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)


def first_tokens(tokenizer: Any, pieces: Iterable[Piece], limit: int) -> tuple[array[int], bool]:
    """At most `limit` ids, and whether the text has more."""
    ids, context = array("i"), ""
    for window in _windows(piece if isinstance(piece, str) else _render(tokenizer, piece) for piece in pieces):
        # Many tokenizers put a space before whatever they are given. The context takes it, and is dropped.
        ids.extend(_encode(tokenizer, context + window)[len(_encode(tokenizer, context)) :])
        context = window[-_CONTEXT:]
        if len(ids) > limit:
            del ids[limit:]
            return ids, True
    if not ids:
        raise OptionError(
            f"the tokenizer of {tokenizer.name_or_path!r} makes no tokens of the text; are its files missing?"
        )
    return ids, False


def start_of(tokenizer: Any) -> list[int]:
    """A model that was trained with a first token routes the rest differently without it."""
    return [tokenizer.bos_token_id] if tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id] else []


def _encode(tokenizer: Any, text: str) -> list[int]:
    with blamed(f"the tokenizer of {tokenizer.name_or_path!r} fails on the text"):
        return tokenizer(_SURROGATE.sub("\ufffd", text), add_special_tokens=False, verbose=False)["input_ids"]


def _render(tokenizer: Any, chat: Chat) -> str:
    if not tokenizer.chat_template:
        return "\n".join(message["content"] for message in chat if message["content"])
    with blamed(f"the model's chat template refuses the chat that begins {chat[0]['content'][:40]!r}"):
        text = tokenizer.apply_chat_template(chat, tokenize=False)
    for message in chat:  # templates pass over a role that they do not know
        if message["role"] not in _ROLES and message["content"].strip() not in text:
            raise OptionError(f"the model's chat template leaves out messages with the role {message['role']!r}")
    return text.removeprefix(tokenizer.bos_token) if start_of(tokenizer) else text  # each sequence gets its own


def _windows(texts: Iterable[str]) -> Iterator[str]:
    rest = ""
    for text in texts:
        rest, at = rest + text, 0
        while len(rest) - at > _WINDOW:
            words = _TO_LAST_WORD.match(rest, at, at + _WINDOW) or _TO_LAST_LINE.match(rest, at, at + _WINDOW)
            end = words.end() if words else at + _WINDOW
            yield rest[at:end]
            at = end
        rest = rest[at:]
    yield rest
