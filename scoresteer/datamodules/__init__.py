"""Packing, shard streams and image decoding."""
