"""How much memory and time a run takes, and the fastest way to run it in the memory there is."""
