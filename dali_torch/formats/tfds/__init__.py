"""What TensorFlow Datasets writes: its description of features, its splits, and episodes."""
