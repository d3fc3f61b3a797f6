"""`tercet generate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from runtime.commands.flags import options_from, with_decoding_flags
from runtime.loading import load


@with_decoding_flags
def generate(
    bundle: Annotated[Path, typer.Argument(help="The folder that `convert` wrote.")],
    texts: Annotated[list[str], typer.Argument(help="The inputs.")],
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    threads: Annotated[int | None, typer.Option(help="Default: the usable cores.")] = None,
    **flags: Any,
) -> None:
    """Generate text from a bundle."""
    with load(bundle, device, threads) as model:
        for output in model.generate(texts, **options_from(flags)):
            print(output if isinstance(output, str) else "\n".join(output))
