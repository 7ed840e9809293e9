"""The environments that ship with the toolkit."""
