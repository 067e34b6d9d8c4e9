"""Decoding and checking the parts of a sample: images, labels, captions and arrays."""
