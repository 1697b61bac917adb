"""WebDataset: tar files in which neighbouring members with one name, but for its ending, are a sample."""
