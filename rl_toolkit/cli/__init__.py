"""The `rl-toolkit` command line."""
