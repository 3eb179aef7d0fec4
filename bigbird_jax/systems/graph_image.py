"""A picture of the block graph that each layer used."""

import math

import numpy as np

from bigbird_jax.attention import BlockPattern
from bigbird_jax.attention.reference import block_graph

UNSEEN, FIXED, PICKED = (235, 235, 235), (0, 114, 178), (230, 159, 0)
PANEL_PIXELS = 192


def graph_image(pattern: BlockPattern | None, length: int, extra_YxNxM: np.ndarray) -> np.ndarray:
    """[height, width, 3]: a panel for each layer, with a row for each query block.

    Window and global blocks are blue, as is all of a dense graph. The selector's picks are orange.
    """
    panels = []
    for extra_NxM in extra_YxNxM:
        colour_NxNx3 = np.array([[FIXED]], np.uint8)
        if pattern is not None:
            count = math.ceil(length / pattern.block_size)
            fixed = block_graph(pattern, count, extra_NxM[:count, :0])
            seen = block_graph(pattern, count, extra_NxM[:count])
            colour_NxNx3 = np.array([UNSEEN, PICKED, FIXED], np.uint8)[fixed.astype(int) + seen]
        zoom = max(1, PANEL_PIXELS // len(colour_NxNx3))
        panel = colour_NxNx3.repeat(zoom, 0).repeat(zoom, 1)
        panels.append(np.pad(panel, ((4, 4), (4, 4), (0, 0)), constant_values=255))
    return np.concatenate(panels, axis=1)
