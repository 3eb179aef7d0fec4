"""Attention research on long-document summarization, in JAX."""

__version__ = "0.1.0"
