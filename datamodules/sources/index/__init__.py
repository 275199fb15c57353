"""A file's records as an Arrow table in the cache, and the way to their images."""
