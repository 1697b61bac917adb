"""Finding, downloading and checking CIFAR's files."""
