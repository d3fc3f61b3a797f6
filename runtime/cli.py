"""The `tercet` command of a runtime-only install."""

import typer

from runtime.commands.bench import bench
from runtime.commands.console import new_app, run_app
from runtime.commands.generate import generate
from runtime.commands.inspect import inspect
from runtime.commands.transcribe import transcribe


def add_commands(app: typer.Typer) -> None:
    for command in (generate, transcribe, inspect, bench):
        app.command()(command)


def main() -> None:
    app = new_app("Run Tercet bundles. Converting and parity come with the full install.")
    add_commands(app)
    run_app(app)
