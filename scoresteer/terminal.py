"""Standard error, for progress. Standard output is kept for results."""

from rich.console import Console

console = Console(stderr=True)  # shared, so that bars stack
