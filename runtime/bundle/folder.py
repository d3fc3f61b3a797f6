"""A bundle on disk: opening it, checking its files, and saving its manifest."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
import xxhash

from runtime.bundle.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    FileRecord,
    Manifest,
)
from runtime.core.errors import BundleError, TercetError, brief

LFS_POINTER = "version https://git-lfs."  # how a file begins that Git LFS has yet to fetch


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

    @contextmanager
    def verified(self) -> Iterator[None]:
        """Verify the files, and fail if any changes before the block ends."""
        before = self._stamps()
        self.verify()
        yield
        if self._stamps() != before:
            raise BundleError(f"{self.folder} changed while it was being loaded. Load it again.")

    def weight_files(self) -> list[Path]:
        """Those that an ONNX graph may keep its weights in. Optimum names them in several ways."""
        paths = [self.file(name) for name in self.manifest.files if not name.endswith(".onnx")]
        return [path for path in paths if path.is_file() and path.stat().st_size]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.manifest.files.values())

    def _stamps(self) -> list[object]:
        stats = (self.file(name).stat() for name in self.manifest.files)
        return [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats]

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
