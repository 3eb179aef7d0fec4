"""The training step, its optimiser, checkpoints, and the loop that joins them."""
