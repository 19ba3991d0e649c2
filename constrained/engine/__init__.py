"""Requests, the scheduler that batches them, and the ways of decoding that run on it."""
