"""The packed format: safetensors shards, Parquet indexes and store.json."""
