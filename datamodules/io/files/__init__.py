"""Readers of text, configs, zip files and .npy files."""
