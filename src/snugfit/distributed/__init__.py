"""The processes of one run: starting them, and what they tell each other."""
