"""What every command does at its edges: UTF-8 streams, and errors without a traceback."""

import errno
import io
import os
import sys
import traceback
import warnings
from contextlib import suppress
from typing import Any

import typer

from runtime.core.errors import TercetError

ERROR_STATUS = 2
CLOSED_PIPE_STATUS = 141  # what a shell reports for a program that SIGPIPE ended


def new_app(summary: str) -> typer.Typer:
    return typer.Typer(
        help=summary,
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )


def run_app(app: typer.Typer) -> None:
    _prepare_streams()
    warnings.showwarning = _show_warning
    try:
        try:
            app()
        finally:
            sys.stdout.flush()  # while a failure can still decide the status
    except (SystemExit, TercetError, OSError) as stop:
        sys.exit(_exit_status(stop))
    except Exception:  # a fault in Tercet; Python's own status of 1 would read as drift
        traceback.print_exc()
        sys.exit(ERROR_STATUS)


def _prepare_streams() -> None:
    """Python gives None for a closed stream. Results written to a closed output must not vanish."""
    sys.stdin = sys.stdin or open(os.devnull)  # noqa: SIM115
    sys.stdout = sys.stdout or open(os.open(os.devnull, os.O_RDONLY), "w")  # noqa: SIM115
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
    for stream, errors in ((sys.stdout, "surrogateescape"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=errors)


def _exit_status(stop: BaseException) -> Any:
    # Typer turns a broken pipe into the status 1, which means drift or failed records here.
    cause = stop.__context__ if isinstance(stop, SystemExit) else stop
    number = getattr(cause, "errno", None)
    if number in (errno.EPIPE, errno.EBADF, errno.ENOSPC):
        with suppress(OSError):  # or Python would flush it again as it exits, and complain
            sys.stdout.close()
        sys.stdout = None
    if number == errno.EPIPE:
        return CLOSED_PIPE_STATUS
    if isinstance(stop, SystemExit):
        return stop.code
    say(f"error: {'Standard output is closed.' if number == errno.EBADF else stop}")
    return ERROR_STATUS


def say(message: str) -> None:
    """Tell the user something that is not the command's result."""
    print(message, file=sys.stderr, flush=True)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    say(f"warning: {message}")
