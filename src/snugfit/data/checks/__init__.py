"""What is wrong with a table, or worth knowing of it."""
