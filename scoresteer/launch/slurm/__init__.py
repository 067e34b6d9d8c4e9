"""Submitting to SLURM: training jobs, and the chain of nightly jobs."""
