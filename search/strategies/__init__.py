"""Deciding which candidate to train next."""
