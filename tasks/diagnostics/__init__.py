"""The output of `ensemble-search check`."""
