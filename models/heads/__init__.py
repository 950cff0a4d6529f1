"""From a backbone's states to logits."""
