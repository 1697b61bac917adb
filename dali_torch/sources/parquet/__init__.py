"""Parquet files: finding them, and reading their rows in any order."""
