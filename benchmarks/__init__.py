"""This package beside its peers: `python -m benchmarks --photos DIR [SECTION ...]`."""
