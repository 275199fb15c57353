"""What runs a dataset on a machine: loaders, workers, buffers and ranks."""
