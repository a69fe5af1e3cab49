"""Decoded datasets and their folds."""
