"""Plans a program as kernel launches over buffers. Nothing here depends on who emits the code."""
