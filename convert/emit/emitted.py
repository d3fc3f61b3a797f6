"""What an emitter tells the manifest."""

from typing import NamedTuple

from runtime.bundle.manifest import Embeddings


class Emitted(NamedTuple):
    graphs: dict[str, dict[str, str]]  # provider -> graph -> file
    embeddings: Embeddings | None
