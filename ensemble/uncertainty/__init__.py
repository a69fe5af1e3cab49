"""The reliability of predicted probabilities."""
