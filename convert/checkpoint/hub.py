"""Finding a source's files, in a folder or on the Hugging Face hub."""

import re
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download

from convert.checkpoint.config import ADAPTER_CONFIG_FILE, CONFIG_FILE, GENERATION_FILE
from convert.checkpoint.tokenizers import files
from convert.errors import CheckpointError
from runtime.bundle.manifest import MANIFEST
from runtime.core.errors import OptionError, brief

_HUB_ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\S+))?", re.ASCII)
_CONFIGS = [CONFIG_FILE, GENERATION_FILE, ADAPTER_CONFIG_FILE, "quant*_config.json"]
# Repositories often hold the same weights in several forms; the first found is enough.
MODEL_FILES = [
    ["model.safetensors", "model-*.safetensors", "model.safetensors.index.json"],
    ["pytorch_model*.bin", "pytorch_model.bin.index.json"],
    ["*.safetensors"],
    ["gptq_model*.bin"],
]
ADAPTER_FILES = [["adapter_model.safetensors"], ["adapter_model.bin"]]


@dataclass(frozen=True)
class Location:
    name: str  # the folder or hub id
    root: Path
    commit: str | None = None  # None for a folder
    subfolder: str | None = None

    @classmethod
    def find(
        cls, source: str, revision: str | None = None, subfolder: str | None = None
    ) -> "Location":
        """Locate a folder, `org/name` or `org/name@revision`. This fetches only its configs."""
        root = Path(source).expanduser()
        if subfolder and (Path(subfolder).anchor or ".." in Path(subfolder).parts):
            raise OptionError(f"--subfolder must lie inside the source, unlike {subfolder}.")
        subfolder = Path(subfolder).as_posix() if subfolder and Path(subfolder).parts else None
        if root.is_dir():
            if revision is not None:
                raise OptionError(f"--revision is for a hub id, and {source} is a folder.")
            found = cls(source, root, None, subfolder)
        elif root.exists():
            raise CheckpointError(f"{source} is a file. Give the folder that holds config.json.")
        elif match := _HUB_ID.fullmatch(source):
            if revision and match[2] not in (None, revision):
                raise OptionError(f"{source} names one revision, and --revision another.")
            root = _download(match[1], revision or match[2], subfolder, _CONFIGS)
            found = cls(match[1], root, root.name, subfolder)
        else:
            raise CheckpointError(f"The folder {source} does not exist.")
        if not found.folder.is_dir():
            raise CheckpointError(f"{source} has no checkpoint in a subfolder {subfolder}.")
        if (found.folder / MANIFEST).is_file():
            raise CheckpointError(f"{source} is a bundle already. Give the original checkpoint.")
        return found

    @property
    def is_folder(self) -> bool:
        return self.commit is None

    @property
    def folder(self) -> Path:
        return self.root / (self.subfolder or "")

    def fetch(self, choices: list[list[str]]) -> None:
        """Download the first of the sets of files that can be had. Offline, that may be any."""
        errors = []
        for patterns in () if self.is_folder else choices:
            try:
                _download(self.name, self.commit, self.subfolder, patterns)
            except CheckpointError as error:
                errors.append(error)
            else:
                if any(any(self.folder.glob(pattern)) for pattern in patterns):
                    return
        if errors:
            raise errors[0]

    def fetch_tokenizer(self) -> bool:
        """Whether there is one."""
        self.fetch([[*files.DECISIVE_FILES]])
        try:
            self.fetch([[*files.OTHER_FILES]])
        except CheckpointError:  # an offline cache may lack those that the tokenizer never reads
            if not files.vocabulary_files(self.folder):
                raise
        return files.has_tokenizer(self.folder)


def _download(name: str, revision: str | None, subfolder: str | None, patterns: list[str]) -> Path:
    prefix = f"{subfolder}/" if subfolder else ""
    # A pattern's star also matches slashes. Of deeper files, only chat templates are wanted.
    deeper = [f"{prefix}*/*.{end}" for end in ("json", "txt", "model", "spm", "bin", "safetensors")]
    allowed = [prefix + pattern for pattern in patterns]
    try:
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=allowed, ignore_patterns=deeper
            )
        )
    except Exception as error:  # from the hub's client, or from the HTTP library beneath it
        what = patterns[0] + (f" at the revision {revision}" if revision else "")
        raise CheckpointError(
            f"{name} is not a folder here, and the hub did not serve its {what}. Check the name, "
            f"the connection and, for a private model, your login. ({brief(error)[:160]})"
        ) from error
