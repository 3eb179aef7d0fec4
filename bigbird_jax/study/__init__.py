"""The runs of a grid, and the work folder that holds them."""
