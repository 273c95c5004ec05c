"""Tasks with labels or numbers for whole rows."""
