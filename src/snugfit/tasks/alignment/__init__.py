"""Tuning a model on what people prefer: preference pairs, reward models, and reinforcement learning by GRPO."""
