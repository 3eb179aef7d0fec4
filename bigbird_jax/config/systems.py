"""What each kind of system reads of a config, and of the documents."""

from bigbird_jax.config.schema import RunConfig

WITHOUT_MODEL = ("lead", "extractive")
RIVAL_SYSTEMS = ("bertsum", "xlnet", "dmca")
UPPER_BOUND = "upper bound"

_OF_MODELS = (
    *("model.", "train.", "parallel.", "quick_compile", "pretrained files"),
    *("data.max_input_length", "extract.method", "titles"),
)
_OF_WRITERS = ("decode.", "data.max_target_length", "data.num_buckets", "data.prefix")
# Settings and fingerprints, by how their names begin. One that is in no list is read by all.
_OWN = {
    "transformer": (*_OF_MODELS, *_OF_WRITERS, "attention."),
    "lead": ("lead_sentences",),
    "extractive": ("extract.", "titles"),
    "bertsum": (*_OF_MODELS, "extract.", "bertsum."),
    "xlnet": (*_OF_MODELS, "extract.", "xlnet."),
    "dmca": (*_OF_MODELS, *_OF_WRITERS, "dmca."),
}
_OF_SOME = tuple(name for names in _OWN.values() for name in names)


def reads(system: str, name: str) -> bool:
    """Whether the setting or fingerprint with this name can change what the system does."""
    return name.startswith(_OWN.get(system, _OF_SOME)) or not name.startswith(_OF_SOME)


def has_model(config: RunConfig) -> bool:
    """Whether the system has weights to train."""
    return config.system not in WITHOUT_MODEL


def ranking_of(config: RunConfig) -> str:
    """How the run ranks an article's text. Lead-N never does."""
    return "identity" if config.system == "lead" else config.extract.method


def reads_whole_article(config: RunConfig) -> bool:
    """XLNet does, unless a first stage has put the best part first."""
    return config.system == "xlnet" and ranking_of(config) == "identity"


def hit_limit(config: RunConfig, output_tokens: int) -> bool | None:
    """Whether `decode.max_length` ended a summary of this length. None where there is no limit."""
    if not reads(config.system, "decode.max_length"):
        return None
    # A forced end token takes the last place.
    return output_tokens >= config.decode.max_length - config.decode.force_end


def is_upper_bound(system: str, method: str) -> bool:
    """Whether a system with this `extract.method` sees the reference of what it summarizes."""
    return system != "lead" and method == "oracle"
