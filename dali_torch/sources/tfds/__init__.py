"""Folders of TensorFlow Datasets, and the steps of their episodes."""
