"""Finding, indexing and reading TFRecord files."""
