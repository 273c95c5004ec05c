"""The run folder and the record in it."""
