"""Corpora of articles with their summaries, and the batches made from them."""
