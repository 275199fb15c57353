"""Opened data, with no Lightning in it: its splits, its plan, and the loading of a step."""
