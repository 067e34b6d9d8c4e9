"""Decoding images, labels and arrays, and dealing with those that cannot be read."""
