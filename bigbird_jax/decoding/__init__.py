"""Greedy and beam search over any model with a cache, each as one compiled loop.

Names end in their shapes: B batch, K beams, T tokens, V vocabulary, C candidates.
"""
