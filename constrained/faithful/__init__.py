"""Sampling from the model conditioned on a grammar."""
