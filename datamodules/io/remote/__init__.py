"""Files at URLs, with a client for each kind that raises only the errors of `failures.py`."""
