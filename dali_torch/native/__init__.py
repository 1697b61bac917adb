"""Compiled kernels and raw memory."""
