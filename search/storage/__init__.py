"""The run directory, local or in a bucket, and pretrained weights."""
