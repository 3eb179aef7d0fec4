"""Tokenizers, sentences, ROUGE and the ranking of passages."""

TEXT_VERSION = 2
"""Of how files are read, sentences split and characters spelled. Each run records it.

Raise it with any change that moves a score on the same files. A run that records none has 1.
"""
