"""The vocabulary and added tokens of a tokenizer that has no tokenizer.json."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

import msgspec

from runtime.text.codecs.base import any_of

VOCABULARY_FILE = "vocabulary.json"


class AddedToken(msgspec.Struct):
    id: int
    lstrip: bool = False
    rstrip: bool = False


class Vocabulary(msgspec.Struct):
    """The ids and conventions of a tokenizer that has no tokenizer.json."""

    added: dict[str, AddedToken]
    source: dict[str, int] = {}
    target: dict[str, int] | None = None  # None if it is the source's
    unknown: str = "<unk>"
    reads_tags: bool = False  # Marian: a leading >>pt<< is one token
    # Which stretches of text between added tokens get SentencePiece's leading space.
    prefix_space: Literal["always", "first", "never"] = "always"
    strips: bool = True  # decoded text loses its outer whitespace
    decodes_apart: list[int] = []  # special tokens, after each of which decoding starts afresh


class SplittingCodec:
    """Cuts text at the added tokens, and leaves what lies between them to `_encode_part`."""

    def __init__(self, file: Callable[[str], Path]) -> None:
        self._vocabulary = msgspec.json.decode(file(VOCABULARY_FILE).read_bytes(), type=Vocabulary)
        self.added = {piece: token.id for piece, token in self._vocabulary.added.items()}
        self._added_pieces = {token: piece for piece, token in self.added.items()}
        self._added_pattern = any_of(self.added)

    def encode(self, text: str, as_target: bool) -> list[int]:
        ids: list[int] = []
        for part, is_first, after in self._parts(text):
            ids += self._encode_part(part, as_target, is_first) + ([after.id] if after else [])
        return ids

    def encode_plain(self, text: str) -> list[int]:
        return self._encode_part(text, as_target=False, is_first=True)

    def _parts(self, text: str) -> Iterator[tuple[str, bool, AddedToken | None]]:
        """Each stretch of plain text, whether it begins the whole, and the token after it."""
        parts = self._added_pattern.split(text)
        tokens = [self._vocabulary.added[piece] for piece in parts[1::2]]
        for before, plain, after in zip([None, *tokens], parts[::2], [*tokens, None], strict=True):
            plain = plain.lstrip() if before and before.rstrip else plain
            yield plain.rstrip() if after and after.lstrip else plain, before is None, after

    def _encode_part(self, text: str, as_target: bool, is_first: bool) -> list[int]:
        raise NotImplementedError
