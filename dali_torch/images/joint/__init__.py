"""Transforms of whole samples, in which masks, boxes and keypoints follow the picture."""
