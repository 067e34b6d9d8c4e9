"""Data: the loader's speed, packing at scale, and models of text and of latents."""
