"""Benchmarks: our attention and our model against their peers, and how the arms grow with length.

Each returns plain data for JSON. PyTorch's arrays are [batch, heads, length, head_dim].
"""
