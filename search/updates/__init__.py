"""Bringing a stored run up to date with corrected labels and added or removed samples."""
