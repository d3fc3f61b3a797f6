"""What every command does at its edges: UTF-8 streams, and errors without a traceback."""

import io
import sys
import traceback
import warnings
from typing import Any

import typer

from runtime.errors import TercetError

ERROR_STATUS = 2


def new_app(summary: str) -> typer.Typer:
    return typer.Typer(
        help=summary,
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )


def run_app(app: typer.Typer) -> None:
    for stream, errors in ((sys.stdout, "surrogateescape"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=errors)
    warnings.showwarning = _show_warning
    try:
        app()
    except (TercetError, OSError) as error:
        say(f"error: {error}")
        sys.exit(ERROR_STATUS)
    except Exception:  # a fault in Tercet; Python's own status of 1 would read as drift
        traceback.print_exc()
        sys.exit(ERROR_STATUS)


def say(message: str) -> None:
    """Tell the user something that is not the command's result."""
    print(message, file=sys.stderr, flush=True)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    say(f"warning: {message}")
