"""From files to logits."""
