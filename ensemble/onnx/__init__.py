"""Exporting an ensemble as one ONNX graph."""
