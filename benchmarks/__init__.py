"""Benchmarks, by subject. Run one from the repository's root: `python -m benchmarks.SUBJECT.NAME`."""
