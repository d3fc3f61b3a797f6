"""The manifest, `tercet.json`, and the folder that it describes."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import xxhash

from runtime.errors import BundleError, TercetError, brief

FORMAT_VERSION = 2
MANIFEST = "tercet.json"
LFS_POINTER = "version https://git-lfs."  # how a file begins that Git LFS has yet to fetch

Format = Literal["onnx", "torchscript"]
Layout = Literal["fast", "standard"]
Precision = Literal["fp32", "fp16", "bf16", "int8", "int4"]
Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 24)]
TokenId = Annotated[int, msgspec.Meta(ge=0, le=1 << 24)]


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

    @property
    def token_bytes(self) -> int:
        return 2 * self.layers * self.heads * self.head_size * 4  # caches are fp32


class Network(msgspec.Struct):
    """What the runtime must know of a model's shape."""

    vocab_size: Size
    source_vocab_size: Size | None  # None for a decoder-only model
    source_positions: Size | None  # None where no table limits the length
    target_positions: Size | None
    self_cache: CacheShape | None = None  # None for graphs that were traced
    cross_cache: CacheShape | None = None
    one_token_steps: bool = False  # decoder-with-past takes no more
    sliding_window: int | None = None  # the widest, if any layer has one

    @property
    def has_encoder(self) -> bool:
        return self.source_vocab_size is not None


class Frame(msgspec.Struct):
    """The special tokens around a text."""

    before: list[TokenId] = []
    after: list[TokenId] = []


class Languages(msgspec.Struct):
    ids: dict[str, TokenId]
    target_goes: Literal["first_token", "start_token", "source_tag"]
    default_target: str | None = None


class TokenizerSpec(msgspec.Struct):
    kind: Literal["tokenizers", "sentencepiece", "bytes", "none"]
    source_frame: Frame
    target_frame: Frame
    special_tokens: dict[str, str] = {}  # such as bos_token, for chat templates
    skipped_ids: list[TokenId] = []  # the special tokens, which skip_special_tokens leaves out
    tidy_spaces: bool = False
    truncate_left: bool = False
    chat_template: str | None = None
    languages: Languages | None = None
    tool_template: str | None = None  # the chat template for calls with tools, if it is another
    sanitize_control_tokens: bool = False
    chat_control_tokens: list[str] | None = None  # None if the template's text says which they are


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


class _Version(msgspec.Struct):
    format_version: int


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Bundle":
        """Read a bundle's manifest. `verify` checks its other files."""
        folder = Path(path).expanduser()
        try:
            if not (folder / MANIFEST).is_file():
                raise BundleError(_why_not_a_bundle(folder))
            refuse_lfs_pointer(folder / MANIFEST, BundleError)
            text = (folder / MANIFEST).read_text(encoding="utf-8-sig")
            version = msgspec.json.decode(text, type=_Version).format_version
            if version > FORMAT_VERSION:
                raise BundleError(
                    f"{folder} has bundle format {version}, and this Tercet reads up to "
                    f"{FORMAT_VERSION}. Upgrade Tercet."
                )
            content = msgspec.json.decode(text)
            if content.pop("checksum", None) != _checksum(content):
                raise BundleError(
                    f"{folder / MANIFEST} was altered after conversion. Copy the bundle again, or "
                    "convert again. To change a default, pass the option."
                )
            return cls(folder.resolve(), msgspec.json.decode(text, type=Manifest))
        except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
            raise BundleError(f"Cannot read {folder / MANIFEST}: {brief(error)}") from error

    def file(self, name: str) -> Path:
        """The path of a file that the manifest lists and the folder holds."""
        if name not in self.manifest.files:
            raise BundleError(f"{self.folder / MANIFEST} does not list {name!r}. Convert again.")
        path = self.folder / name
        if "\0" in name or path.resolve().parent != self.folder:
            raise BundleError(
                f"{name!r} points outside the bundle {self.folder}. A bundle holds its own files: "
                "if these are links, copy the folder with the links followed."
            )
        if not os.path.isfile(path):
            raise BundleError(f"{path} is missing. Copy the whole bundle, or convert again.")
        return path

    def graph(self, provider: str, name: str) -> Path:
        file = self.manifest.graphs.get(provider, {}).get(name)
        if file is None:
            raise BundleError(f"{self.folder} has no {name} graph for {provider}. Convert again.")
        return self.file(file)

    def altered_files(self) -> list[str]:
        """The files whose bytes changed since conversion. A wrong size is an error."""
        altered = []
        for name, expected in self.manifest.files.items():
            found = describe_file(self.file(name))
            if found.size != expected.size:
                refuse_lfs_pointer(self.folder / name, BundleError)
                raise BundleError(
                    f"{self.folder / name} has {found.size:,} bytes instead of {expected.size:,}: "
                    "it is truncated or altered. Copy the bundle again, or convert again."
                )
            if found != expected:
                altered.append(name)
        return altered

    def verify(self) -> None:
        if altered := self.altered_files():
            raise BundleError(
                f"{self.folder / altered[0]} was altered after conversion. "
                "Copy the bundle again, or convert again."
            )

    def save(self) -> None:
        content = msgspec.to_builtins(self.manifest)
        text = msgspec.json.encode(content | {"checksum": _checksum(content)})
        text = msgspec.json.format(text, indent=1)
        (self.folder / MANIFEST).write_bytes(text + b"\n")


def describe_file(path: Path) -> FileRecord:
    digest, chunk = xxhash.xxh3_64(), memoryview(bytearray(1 << 18))
    try:
        with path.open("rb", buffering=0) as file:
            while count := file.readinto(chunk):
                digest.update(chunk[:count])
            return FileRecord(size=file.tell(), xxh3=digest.hexdigest())
    except OSError as error:
        raise BundleError(f"Cannot read {path}: {error.strerror}") from error


def is_lfs_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(LFS_POINTER)) == LFS_POINTER.encode()


def refuse_lfs_pointer(path: Path, error: type[TercetError]) -> None:
    if is_lfs_pointer(path):
        raise error(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


def _checksum(content: object) -> str:
    """Of a manifest's values, however they are laid out."""
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode(content, order="sorted"))


def _why_not_a_bundle(folder: Path) -> str:
    if not folder.exists():
        return f"{folder} does not exist. Give the folder that `tercet convert` wrote."
    if (folder / "config.json").is_file():
        return f"{folder} is a checkpoint, not a bundle. Run: tercet convert auto {folder}"
    return f"{folder} is not a bundle: it has no {MANIFEST}."
