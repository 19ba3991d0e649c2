"""Explored prefixes, their bounds and their files. It knows no model."""
