"""The DataModules: thin adapters from datasets to Lightning."""
