"""Tokenizers, sentences and ROUGE."""
