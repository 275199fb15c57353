"""One client for each kind of URL. They turn all that can go wrong into errors of `failures.py`."""
