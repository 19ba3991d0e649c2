"""Tokenizers, the token trie, and what a terminal does to it. It knows no rules."""
