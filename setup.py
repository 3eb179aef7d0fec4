"""The wheel has one top-level name: the commands and the configs go inside `bigbird_jax`."""

from setuptools import find_packages, setup

INSIDE = {"bigbird_jax.experiments": "experiments", "bigbird_jax.configs": "configs"}

setup(
    packages=[*find_packages(include=["bigbird_jax", "bigbird_jax.*"]), *INSIDE],
    package_dir={"bigbird_jax": "bigbird_jax", **INSIDE},
    package_data={"bigbird_jax": ["py.typed"], "bigbird_jax.report": ["templates/*"]},
)
