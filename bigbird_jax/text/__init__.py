"""Tokenizers, sentences and the ranking of passages."""

TEXT_VERSION = 2
"""The version of how files are read, sentences split and characters spelled.

Raise it with any change that moves a score on the same files. Each run records it, and a run that
records none has version 1.
"""
