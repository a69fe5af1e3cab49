"""Allocating hardware to jobs, running them and retrying them."""
