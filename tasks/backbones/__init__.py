"""The names, architectures and pretrained weights of backbones."""
