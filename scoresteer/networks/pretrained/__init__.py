"""Denoisers from diffusers pipelines, one file for each family."""
