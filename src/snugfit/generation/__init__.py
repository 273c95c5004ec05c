"""Generating text, a token at a time."""
