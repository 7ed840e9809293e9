"""Whole tasks in one call: `run`, `check`, `diagnose` and `estimate`."""
