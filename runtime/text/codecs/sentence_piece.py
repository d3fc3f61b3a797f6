"""A SentencePiece model, run by the `sentencepiece` library."""

from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from runtime.text.codecs.base import IN_NO_VOCABULARY, REPLACEMENT, fallback_byte
from runtime.text.codecs.vocabulary import SplittingCodec

SOURCE_PIECES_FILE = "source.spm"
TARGET_PIECES_FILE = "target.spm"

# Protobuf merges concatenated messages. This one is normalizer_spec { add_dummy_prefix: false }.
_NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"


class SentencePieceCodec(SplittingCodec):
    """SentencePiece cuts the text, and a separate vocabulary numbers the pieces."""

    def __init__(self, file: Callable[[str], Path]) -> None:
        from sentencepiece import SentencePieceProcessor

        super().__init__(file)
        source, target = (file(x).read_bytes() for x in (SOURCE_PIECES_FILE, TARGET_PIECES_FILE))
        self._source = self._target = SentencePieceProcessor(model_proto=source)
        if target != source:
            self._target = SentencePieceProcessor(model_proto=target)
        if self._vocabulary.prefix_space != "always":
            self._unprefixed = SentencePieceProcessor(model_proto=source + _NO_DUMMY_PREFIX)
        self._target_ids = self._vocabulary.target or self._vocabulary.source
        self._pieces = {token: piece for piece, token in self._target_ids.items()}
        self._pieces |= self._added_pieces

    def unknown(self, text: str, ids: Sequence[int], as_target: bool) -> list[str]:
        known = self._ids(as_target)
        if known[self._vocabulary.unknown] not in ids:
            return []
        cuts = (self._cut(part, as_target, is_first) for part, is_first, _ in self._parts(text))
        return [piece.replace("▁", " ") for cut in cuts for piece in cut if piece not in known]

    def decode(self, ids: Sequence[int], errors: str = "replace") -> str:
        vocabulary, text = self._vocabulary, ""
        model = self._source if vocabulary.target is None else self._target
        model = self._unprefixed if vocabulary.prefix_space == "never" else model
        at_start = True
        # SentencePiece decodes its control tokens to nothing, so added tokens are written here.
        for is_added, run in groupby(ids, self._added_pieces.__contains__):
            tokens = list(run)
            pieces = [self._pieces.get(token, REPLACEMENT) for token in tokens]
            if is_added:
                for token, piece in zip(tokens, pieces, strict=True):
                    at_start = token in vocabulary.decodes_apart
                    text += piece.replace("▁", " ") + " " * (at_start and vocabulary.reads_tags)
            elif at_start:
                text += model.decode_pieces(pieces)
            else:  # a piece before these keeps their leading space
                text += model.decode_pieces([IN_NO_VOCABULARY, *pieces])[1:]
        return text.replace("▁", " ").strip() if vocabulary.strips else text

    def piece(self, token: int) -> str | None:
        return self._pieces.get(token)

    def raw_bytes(self, token: int) -> bytes | None:
        piece = self._pieces.get(token, "")
        return fallback_byte(piece) or piece.replace("▁", " ").encode()

    def _ids(self, as_target: bool) -> dict[str, int]:
        return self._target_ids if as_target else self._vocabulary.source

    def _encode_part(self, text: str, as_target: bool, is_first: bool) -> list[int]:
        ids = self._ids(as_target)
        unknown = ids[self._vocabulary.unknown]
        return [ids.get(piece, unknown) for piece in self._cut(text, as_target, is_first)]

    def _cut(self, text: str, as_target: bool, is_first: bool) -> list[str]:
        tags: list[str] = []
        if self._vocabulary.reads_tags and text.startswith(">>") and "<<" in text:
            tag, _, text = text.partition("<<")
            tags.append(tag + "<<")
        prefix = self._vocabulary.prefix_space
        if prefix == "never" or (prefix == "first" and not is_first):
            pieces: list[str] = self._unprefixed.encode(text, out_type=str)
            # A model that trims whitespace loses a real leading space, which its prefix restores.
            if not text[:1].isspace() or self._unprefixed.normalize(text[:1]):
                return pieces
        model: Any = self._target if as_target else self._source
        return [*tags, *model.encode(text, out_type=str)]
