"""One encoder-decoder for every arm, and the conversion of pretrained weights into it.

Names end in their shapes: B batch, S source tokens, T target tokens, L either, E model width,
H heads, D head size, V vocabulary, K beams, Y layers.
"""
