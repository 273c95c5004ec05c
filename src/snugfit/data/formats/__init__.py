"""Each file format, as a Table."""
