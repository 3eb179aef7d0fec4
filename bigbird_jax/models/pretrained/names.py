"""The table between our weights and Hugging Face's tensors, which is read in both directions."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bigbird_jax.models.spec import Params


class Place(NamedTuple):
    """Where a checkpoint keeps one of our weights."""

    name: str
    layers: int = 0
    """If ours is a stack of layers, each is a transposed tensor, with its number for the {}."""
    unused_rows: int = 0
    """Their table begins with so many rows that the model never reads."""
    is_row: bool = False
    """Whether our vector is their matrix of one row."""


# By our name.
Places = dict[str, Place]


def to_params(places: Places, read: Callable[[str], np.ndarray]) -> Params:
    """Our weights, from a function that reads one tensor by name."""

    def weight(place: Place) -> np.ndarray:
        if place.layers:
            return np.stack([read(place.name.format(i)).T for i in range(place.layers)])
        return read(place.name)[0] if place.is_row else read(place.name)[place.unused_rows :]

    return {ours: weight(place) for ours, place in places.items()}


def to_tensors(places: Places, params: Params) -> dict[str, np.ndarray]:
    """Their tensors by name: the inverse of `to_params`."""
    tensors: dict[str, np.ndarray] = {}
    for ours, place in places.items():
        x = params[ours]
        if place.layers:
            tensors |= {place.name.format(i): layer.T for i, layer in enumerate(x)}
        elif place.unused_rows:
            tensors[place.name] = np.pad(x, ((place.unused_rows, 0), (0, 0)))
        else:
            tensors[place.name] = x[None] if place.is_row else x
    return tensors
