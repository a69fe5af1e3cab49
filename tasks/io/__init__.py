"""Atomic writes, tables and out-of-core arrays."""
