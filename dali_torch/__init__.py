"""A fast replacement for PyTorch's DataLoader."""
