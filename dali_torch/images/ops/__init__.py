"""torchvision's transforms as operations on whole batches."""
