"""From files and tables to columns, labels, splits and tokens."""
