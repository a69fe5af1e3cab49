"""The features that backbones have extracted, stored so that each image passes a backbone once."""
