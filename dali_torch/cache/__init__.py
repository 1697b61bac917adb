"""What is derived from users' data and kept on disk."""
