"""A run from its settings to its saved model: prepare, plan, train and finish."""
