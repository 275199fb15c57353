"""One reader for each way that images with text, or pairs, lie on disk."""
