"""Codecs convert between an environment's actions and the form that a network works with."""
