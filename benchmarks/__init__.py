"""Measurements of snugfit beside transformers.Trainer. docs/performance.md has the method and the figures."""
