"""Analyses of cached features with a linear probe: confounders and the learning curve."""
