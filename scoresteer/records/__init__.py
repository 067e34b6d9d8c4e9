"""What a run leaves on disk. Reading it needs no torch."""
