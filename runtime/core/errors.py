"""Expected failures. Each message names the cause and, where there is one, the cure."""

import difflib
import warnings
from collections.abc import Iterable
from inspect import currentframe
from itertools import takewhile
from traceback import walk_stack


class TercetError(Exception):
    """The base of every expected failure."""


class BundleError(TercetError):
    """A bundle is missing, damaged or of an unknown format."""


class GraphError(BundleError):
    """A forward pass failed."""


class InputError(TercetError, ValueError):
    """A text, a list of token ids or an input file cannot be used."""


class TemplateLimitError(InputError):
    """A chat template took too much time or memory."""


class OptionError(TercetError, ValueError):
    """An option is unknown, unsupported or out of range."""


class DeviceError(TercetError):
    """A device is unavailable, out of memory, or gives wrong results."""


class CudaUnavailableError(DeviceError):
    """There is no CUDA to use, as opposed to one that fails."""


class CallerError(Exception):
    """Carries an error from a caller's own code, such as a logits_processor, back to the caller."""

    def __init__(self, raised: BaseException) -> None:
        self.raised = raised


class TercetWarning(UserWarning):
    """The call went through, but perhaps not as the caller meant."""


class UnknownTextWarning(TercetWarning):
    """An input holds characters that the model's vocabulary cannot spell."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the closest choice, or nothing if none is close."""
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def brief(error: BaseException) -> str:
    """A library's message, on one line of bounded length."""
    return " ".join(str(error).split())[:400] or type(error).__name__


def warn(message: str, category: type[TercetWarning] = TercetWarning) -> None:
    """The warning points at the first caller outside the runtime."""
    callers = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(currentframe()))
    own = takewhile(lambda module: module.partition(".")[0] in ("runtime", "functools"), callers)
    warnings.warn(message, category, stacklevel=1 + len(list(own)))
