"""The training loop. It knows rows, costs and losses, and nothing of tasks or model libraries."""
