"""Ending a job that hangs, and never one that is only slow.

Each rank notes its signs of life in `pulse`. A small process beside it, its `guard`, reads them, and still
runs when the rank is frozen or holds Python's lock. The guard of rank 0 judges the whole job.
"""

from scoresteer.watchdog.pulse import beat, locked, patient

__all__ = ["beat", "locked", "patient"]
