"""Ordinary training scripts that step off the straight path, each with the result that it must give."""
