"""Lark text to rules and byte-level terminals. Knows no tokens."""
