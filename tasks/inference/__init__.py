"""Applying stored fold models to new samples."""
