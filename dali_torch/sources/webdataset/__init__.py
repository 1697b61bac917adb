"""Tar shards: finding them, indexing them and reading their samples."""
