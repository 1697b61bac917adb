"""The TFRecord container: framing, checksums and index files."""
