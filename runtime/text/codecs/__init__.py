"""The ways in which a bundle spells text: `tokenizers`, SentencePiece, raw bytes, or not at all."""

from collections.abc import Callable
from pathlib import Path

from runtime.text.codecs.base import Codec
from runtime.text.codecs.raw import ByteCodec, IdCodec
from runtime.text.codecs.sentence_piece import SentencePieceCodec
from runtime.text.codecs.tokenizer_json import TokenizersCodec

CODECS: dict[str, Callable[[Callable[[str], Path]], Codec]] = {
    "tokenizers": TokenizersCodec,
    "sentencepiece": SentencePieceCodec,
    "bytes": ByteCodec,
    "none": IdCodec,
}
