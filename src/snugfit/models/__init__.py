"""Stock transformers models: finding, loading, sizing and saving them."""
