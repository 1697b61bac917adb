"""torchvision transforms, planned and run a batch at a time."""
