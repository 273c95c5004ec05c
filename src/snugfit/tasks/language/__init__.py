"""Tasks whose model predicts tokens."""
