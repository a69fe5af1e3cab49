"""Classifying new samples with a stored ensemble."""
