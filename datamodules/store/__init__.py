"""The packed format: safetensors shards, Parquet indexes and a JSON manifest."""
