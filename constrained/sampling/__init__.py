"""From logits and a mask to one token."""
