"""Using a trained model: predictions and scores, in memory that does not grow with the rows."""
