"""A parser for each way that data lies on disk. Each yields `Rows`, and decides nothing."""
