"""The wiring behind the public functions."""
