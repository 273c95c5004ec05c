"""Writing a model for another runtime, and checking it. `inference/runtimes.py` runs what is written here."""
