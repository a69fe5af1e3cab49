"""Listing samples from a sheet, which has one row per sample."""
