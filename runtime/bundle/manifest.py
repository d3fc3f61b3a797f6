"""The manifest, `tercet.json`."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from runtime.core.limits import TokenId
from runtime.text.spec import TokenizerSpec

FORMAT_VERSION = 2
MANIFEST = "tercet.json"
MEL_FILTERS = "mel_filters.npy"

Format = Literal["onnx", "torchscript"]
Layout = Literal["fast", "standard"]
Precision = Literal["fp32", "fp16", "bf16", "int8", "int4"]
Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 24)]


class Origin(msgspec.Struct, kw_only=True):
    name: str  # a hub id, or a folder relative to the bundle
    is_folder: bool
    commit: str | None = None  # on the hub
    subfolder: str | None = None


class Source(Origin, kw_only=True):
    model_type: str
    sha256: str  # of the weight files, in name order
    base: Origin | None = None  # the model that an adapter was merged into
    tokenizer: Origin | None = None  # if the user named one
    merged: bool = False  # the user said that the weights hold the adapter beside them already


class FileRecord(msgspec.Struct):
    size: int
    xxh3: str


class CacheShape(msgspec.Struct):
    """The keys or values of one token, in each layer."""

    layers: Size
    heads: Size
    head_size: Size
    dtype: Literal["float32", "int8"] = "float32"  # on the CPU; a GPU's is always float32

    @property
    def token_bytes(self) -> int:
        return 2 * self.layers * self.heads * self.head_size * (1 if self.dtype == "int8" else 4)


class Network(msgspec.Struct):
    """What the runtime must know of a model's shape."""

    vocab_size: Size
    source_vocab_size: Size | None  # None for a decoder-only model, and for a speech model
    source_positions: Size | None  # None where no table limits the length
    target_positions: Size | None
    self_cache: CacheShape | None = None  # None for graphs that were traced
    cross_cache: CacheShape | None = None
    one_token_steps: bool = False  # decoder-with-past takes no more
    sliding_window: int | None = None  # the widest, if any layer has one
    attention_heads: Size | None = None  # the most that any layer has; format 1 does not say
    encoder_stages: int = 0  # 0 if the encoder graph cannot run in chunks
    mel_bands: Size | None = None  # of the spectrogram that a speech model's encoder takes

    @property
    def has_encoder(self) -> bool:
        return self.source_vocab_size is not None or self.mel_bands is not None

    @property
    def caches(self) -> list[CacheShape]:
        return [cache for cache in (self.self_cache, self.cross_cache) if cache]

    def with_float_caches(self) -> "Network":
        own, cross = (
            x and replace(x, dtype="float32") for x in (self.self_cache, self.cross_cache)
        )
        return replace(self, self_cache=own, cross_cache=cross)


class Speech(msgspec.Struct, kw_only=True):
    """How a Whisper model reads audio, and the tokens that steer it, by transformers' names."""

    sampling_rate: Size
    n_fft: Size
    hop_length: Size
    no_timestamps_token_id: TokenId  # the no-speech token is before it, and the timestamps after
    prev_sot_token_id: TokenId
    max_initial_timestamp_index: int | None
    median_filter_width: Size
    languages: dict[str, TokenId]  # by code; none for an English-only model
    language_names: dict[str, str]  # each name's code
    tasks: dict[str, TokenId]
    defaults: dict[str, Any]  # the checkpoint's, for the options of `transcribe`


class Probe(msgspec.Struct):
    """A short input and the scores that the validated bundle gave it on the CPU."""

    source: list[TokenId]
    target: list[TokenId]
    top_ids: list[list[TokenId]]
    top_log_probs: list[list[float]]
    tolerance: float


class Embeddings(msgspec.Struct):
    """Where the decoder's input embeddings are."""

    file: str
    name: str
    width: Size
    dtype: Literal["float32", "float16"] = "float32"  # these two are for a file of raw weights
    offset: Annotated[int, msgspec.Meta(ge=0)] = 0


class Manifest(msgspec.Struct):
    format_version: int
    tercet_version: str
    source: Source
    format: Format
    layout: Layout
    precision: Precision
    graphs: dict[str, dict[str, str]]  # provider ("any", "cpu", "cuda") -> graph -> file
    files: dict[str, FileRecord]
    network: Network
    tokenizer: TokenizerSpec
    generation: dict[str, Any]  # the checkpoint's decoding defaults
    kept_precise: dict[str, str] = {}  # layer -> the higher precision that it needed
    embeddings: Embeddings | None = None
    parity: dict[str, Any] | None = None
    probe: Probe | None = None
    speech: Speech | None = None
