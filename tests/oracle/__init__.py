"""Random training scripts, run on our loader and checked against torch's loader over torchvision's datasets.

`script` makes a script from a seed, `program` builds its datasets and loaders, `run` plays its moves, and `checks`
judges the batches. `python -m tests.oracle --scripts 1000` runs many.
"""
