"""The one path from a layout's rows to the records of an index."""
