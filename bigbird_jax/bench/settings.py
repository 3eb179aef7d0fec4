"""What a benchmark can be told, as flags. This loads without JAX, so that --help is quick."""

import argparse
import dataclasses
from typing import Any

from bigbird_jax.runtime.errors import UserError

EXPERIMENTS = ("aft", "bigbird", "aft_sparse", "bayes", "aft_bayes")
ARMS = (*EXPERIMENTS, "full")
PEERS = ("sdpa", "flex", "huggingface", "ctranslate2")
# Hugging Face's BigBird is fully connected up to 11 blocks.
FEWEST_BLOCKS = 12


def _flag(default: Any, purpose: str, choices: tuple[str, ...] | None = None) -> Any:
    return dataclasses.field(default=default, metadata={"help": purpose, "choices": choices})


@dataclasses.dataclass(frozen=True)
class Settings:
    """What all the benchmarks share."""

    precision: str = _flag("float32", "of matrix products", ("float32", "bfloat16", "float16"))
    block_size: int = _flag(64, "tokens in a block")

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            for each in value if isinstance(value, tuple) else [value]:
                if isinstance(each, int) and each < 1:
                    raise UserError(f"--{name.replace('_', '-')} must be at least 1, not {each}.")


@dataclasses.dataclass(frozen=True)
class HeadSettings(Settings):
    """The size of q, k and v."""

    heads: int = _flag(12, "attention heads")
    head_dim: int = _flag(64, "size of each head")


@dataclasses.dataclass(frozen=True)
class AttentionSettings(HeadSettings):
    """One call of attention, against PyTorch, FlexAttention and Hugging Face's BigBird."""

    length: int = _flag(4096, "tokens")
    long_length: int = _flag(16384, "tokens at which the selectors are compared again")
    repeats: int = _flag(15, "rounds, each of which times everything once")
    only: tuple[str, ...] = _flag((), "run only these parts", ("forward", "backward", "long"))
    without: tuple[str, ...] = _flag((), "leave these peers out", PEERS)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.length % self.block_size or self.length < FEWEST_BLOCKS * self.block_size:
            raise UserError(
                f"Hugging Face's BigBird needs a --length of {FEWEST_BLOCKS} or more whole blocks "
                f"of {self.block_size} tokens, not {self.length}."
            )


@dataclasses.dataclass(frozen=True)
class ModelSettings(Settings):
    """One summary and one training step, against Hugging Face's T5 and CTranslate2."""

    model: str = _flag("google-t5/t5-small", "a T5 model's hub id or folder")
    length: int = _flag(3072, "tokens in")
    summary_length: int = _flag(200, "tokens out")
    beams: int = _flag(4, "of the beam search")
    repeats: int = _flag(2, "rounds, each of which times everything once")
    only: tuple[str, ...] = _flag((), "run only these parts", ("greedy", "beam", "train"))
    without: tuple[str, ...] = _flag((), "leave these peers out", PEERS)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.beams < 2:
            raise UserError("--beams must be at least 2. One beam is the part named greedy.")


@dataclasses.dataclass(frozen=True)
class ScalingSettings(HeadSettings):
    """Time and memory against length, for each arm's attention, and an encoder at the longest."""

    lengths: tuple[int, ...] = _flag(tuple(2**n for n in range(9, 17)), "tokens")
    fit_from: int = _flag(4096, "the least length that the exponents are fitted to")
    full_up_to: int = _flag(8192, "the greatest length for the quadratic arm, full")
    arms: tuple[str, ...] = _flag(ARMS, "which arms", ARMS)
    model: str = _flag("google-t5/t5-small", "the encoder's hub id or folder; empty for none")
    repeats: int = _flag(2, "the fewest timed calls at each point")
    milliseconds: int = _flag(1000, "the least time spent timing each point")
    plot: str = _flag("scaling.png", "the log-log plot: a .png, .pdf or .svg")


BENCHMARKS: dict[str, type[Settings]] = {
    "attention": AttentionSettings,
    "model": ModelSettings,
    "scaling": ScalingSettings,
}


def add_flags(parser: argparse.ArgumentParser, kind: type[Settings]) -> None:
    """A flag for each setting."""
    for field in dataclasses.fields(kind):
        many = isinstance(field.default, tuple)
        values: Any = field.default if many else [field.default]
        default = f" (default: {' '.join(map(str, values))})" if values else ""
        parser.add_argument(
            f"--{field.name.replace('_', '-')}",
            type=type(values[0]) if values else str,
            nargs="+" if many else None,
            default=field.default,
            choices=field.metadata["choices"],
            help=field.metadata["help"] + default,
        )


def from_flags(arguments: argparse.Namespace, kind: type[Settings]) -> Settings:
    """The checked settings."""
    values = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(kind)}
    for name, value in values.items():
        if isinstance(value, list):
            values[name] = tuple(dict.fromkeys(value))
    return kind(**values)
