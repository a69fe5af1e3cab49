"""File names and schemas of runs and bundles."""
