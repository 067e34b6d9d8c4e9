"""`scoresteer trust`."""

from typing import Annotated

import typer

from scoresteer import trusted


def trust(
    network: Annotated[str, typer.Argument(metavar="FILE.py:CLASS", help="Read the file first.")],
) -> None:
    """Let models that someone else trained with their own network run its code."""
    print(f"Models with model.digest={trusted.trust(network)} may now run {network}.")
