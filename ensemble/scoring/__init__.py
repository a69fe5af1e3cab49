"""Metrics, fusion and calibration, as functions of arrays."""
