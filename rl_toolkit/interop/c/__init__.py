"""Renders a policy as C99."""
