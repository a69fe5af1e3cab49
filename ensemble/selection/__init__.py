"""Selecting an ensemble and estimating its score."""
