"""Byte ranges from local files and S3, and the cache."""
