"""Datasets: sample ids in, batch columns out."""
