"""Tasks that mark parts of a text."""
