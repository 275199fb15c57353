"""`t2i pack`: surveys a source, encodes what the store lacks, and commits a new index."""
