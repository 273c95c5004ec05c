"""What a sweep tries next, and what it keeps of its trials. `api/sweep.py` runs them."""
