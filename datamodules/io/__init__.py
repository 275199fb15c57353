"""Storage, the cache, and the reading of text, configs and .npy files."""
