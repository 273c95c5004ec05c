"""The command line: it lists the benchmarks, runs them, stores their results and renders the docs."""
