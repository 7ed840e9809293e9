"""Plans a program as kernel launches over buffers, independently of the code generator."""
