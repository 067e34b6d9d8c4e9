"""Typed settings, one section per part of a job. Nothing here imports torch."""
