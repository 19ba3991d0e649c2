"""The batch loop, and the ways of decoding that run on it."""
