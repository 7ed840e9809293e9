"""Datasets for offline RL: transitions that are read from arrays, tables and files."""
