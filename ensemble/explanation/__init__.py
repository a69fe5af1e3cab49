"""Heat maps of the evidence for a prediction, and similar training samples."""
