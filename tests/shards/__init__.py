"""Tar shards and Parquet."""
