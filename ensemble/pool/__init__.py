"""The out-of-fold logits of all members."""
