"""TFDS folders for tests."""
