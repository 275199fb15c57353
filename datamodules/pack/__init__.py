"""`t2i pack`: hashes a dataset, encodes what the store lacks, and commits a new index."""
