"""Decoding JPEGs on the GPU."""
