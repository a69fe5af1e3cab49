"""Errors, messages, devices and CPU resources."""
