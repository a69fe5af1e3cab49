"""Readers of image formats, and the pixel encoding that they share."""
