"""Logged steps: reading them from arrays, tables and files, and keeping them."""
