"""Expected failures of conversion."""

from collections.abc import Iterator
from contextlib import contextmanager

from runtime.core.errors import TercetError, brief


class CheckpointError(TercetError):
    """A checkpoint is missing, incomplete or damaged."""


class UnsupportedError(TercetError):
    """A checkpoint or a combination of options needs something that Tercet lacks."""


class OutputError(TercetError):
    """The output folder cannot be used."""


class ParityError(TercetError):
    """The converted model differs from the original."""


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Blame whatever a library raises on the file that it was given; they share no error type."""
    try:
        yield
    except (TercetError, MemoryError):
        raise
    except Exception as error:
        raise CheckpointError(f"Cannot read {what}: {brief(error)}") from error
