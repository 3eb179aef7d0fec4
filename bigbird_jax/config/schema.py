"""Every setting of a study, with its default, its meaning and its limits."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from bigbird_jax.config.fields import options, setting

SPLITS = ("train", "validation", "test")

# Settings that share part of their meaning. A plain `setting` changes the training.
corpus = partial(setting, read_by_all=True)
sparse = partial(setting, matters_if=lambda config: config.attention.graph != "dense")
in_blocks = partial(
    setting, matters_if=lambda x: {x.attention.graph, x.attention.cross_graph} != {"dense"}
)
decoding = partial(setting, changes="decoding")
sampling = partial(setting, changes="decoding", read_by_all=True)
timing = partial(setting, changes="timing", read_by_all=True)
harmless = partial(setting, changes="nothing", read_by_all=True)


@dataclass(frozen=True)
class DataConfig:
    """The documents, and how much of each a model reads."""

    source: str = corpus(
        "aclsum",
        "aclsum, tfds:NAME, a file, a folder or an archive.",
        fingerprint="training documents",
        is_path=True,
    )
    max_input_length: int = setting(
        2048, "Tokens read of each article. With no first stage, XLNet reads them all.", at_least=8
    )
    max_target_length: int = setting(192, "Tokens of each summary in the loss.", at_least=2)
    num_buckets: int = setting(
        4, "Input lengths to compile for: the maximum, its half, and so on.", at_least=1
    )
    prefix: str = setting("auto", "Put before each article; auto is what the checkpoint expects.")
    article_field: str = corpus("", "The article's field, if it has no usual name.")
    summary_field: str = corpus("", "The summary's field, if it has no usual name.")
    id_field: str = corpus("", "The id's field, if it has no usual name.")
    title_field: str = corpus("", "The title's field, if it has no usual name.", kw_only=True)
    summary_list: str = corpus(
        "",
        "What a list in the summary's field is. Unset, it is sentences, with a note.",
        choices=("sentences", "references"),
        kw_only=True,
        fingerprint="training documents",
    )
    encoding: str = corpus(
        "",
        "Of text files, if they are not Unicode or Windows-1252.",
        fingerprint="training documents",
    )
    held_out_share: float = corpus(
        0.1, "A lone file's share for validation, and again for test.", above=0, below=0.5
    )
    split_seed: int = corpus(0, "Seeds the hash that splits a lone file.", at_least=0)
    cache_dir: str = harmless(
        "", "For documents and tokens; by default the work folder's cache/.", is_path=True
    )
    tfds_dir: str = harmless("", "TFDS's folder; by default its own.", is_path=True)


@dataclass(frozen=True)
class Architecture:
    """The shape of the encoder-decoder. The defaults are t5-small's."""

    vocab_size: int = setting(32128, "The most subwords to learn.", at_least=260)
    width: int = setting(512, "Size of a token's vector.", at_least=2)
    num_heads: int = setting(8, "Attention heads.", at_least=1)
    head_dim: int = setting(64, "Size of each head.", at_least=1)
    mlp_width: int = setting(2048, "Hidden size of the feed-forward layers.", at_least=1)
    encoder_layers: int = setting(6, "Layers of the encoder.", at_least=1)
    decoder_layers: int = setting(6, "Layers of the decoder.", at_least=1)
    activation: str = setting(
        "relu", "Of the feed-forward layers.", choices=("relu", "gelu", "gelu_tanh")
    )
    gated_mlp: bool = setting(False, "Gate the activation with a second projection.")
    use_bias: bool = setting(False, "Give the linear layers bias vectors.")
    bias_free_attention: bool = setting(
        False, "Leave the bias vectors out of attention's projections all the same."
    )
    logit_bias: bool = setting(False, "Add a bias to the logits.")
    norm: str = setting("rms", "RMSNorm or LayerNorm.", choices=("rms", "layer"))
    norm_position: str = setting(
        "pre", "Before each sublayer, or after its residual sum.", choices=("pre", "post")
    )
    embedding_norm: bool = setting(False, "Normalise the embeddings too.")
    norm_epsilon: float = setting(1e-6, "Added to the variance.", above=0)
    positions: str = setting(
        "relative",
        "T5's bias, or vectors added to the embeddings.",
        choices=("relative", "sinusoidal", "sinusoidal_halves", "learned"),
    )
    max_positions: int = setting(1024, "The least length of a learned position table.", at_least=1)
    relative_buckets: int = setting(32, "Distinct values of the relative bias.", at_least=4)
    relative_distance: int = setting(128, "Where the relative bias levels off.", at_least=4)
    tie_embeddings: bool = setting(True, "Use the embeddings as the output layer.")
    scale_embeddings: bool = setting(False, "Multiply embeddings by sqrt(width).")
    scale_logits: bool = setting(True, "Divide the output layer's input by sqrt(width).")
    scale_queries: bool = setting(False, "Divide queries by sqrt(head_dim).")


@dataclass(frozen=True)
class ModelConfig:
    """Where the weights come from. A checkpoint brings its own architecture."""

    init: str = setting(
        "google-t5/t5-small",
        "A hub id, a checkpoint, a run or a work folder; empty for from scratch.",
        fingerprint="pretrained files",
        is_path=True,
    )
    calibration_examples: int = setting(
        8, "Training documents used to convert softmax layers to AFT.", at_least=1
    )
    precision: str = setting(
        "float32",
        "Of matrix products. Weights, norms and softmax stay in float32.",
        choices=("float32", "bfloat16", "float16"),
        kw_only=True,
    )
    architecture: Architecture = field(default_factory=Architecture)


@dataclass(frozen=True)
class AttentionConfig:
    """Self-attention is a mixer over a graph. Cross-attention is softmax over its own graph."""

    mixer: str = setting("softmax", "Set by each arm: softmax, aft or module:function.")
    graph: str = setting(
        "dense", "Set by each arm: dense, a selector such as bayes, or module:function."
    )
    mixer_options: dict[str, Any] = options(help="An option of the mixer.")
    graph_options: dict[str, Any] = options(help="An option of the selector.")
    softmax_decoder: bool = setting(
        False,
        "Keep the decoder on softmax, whatever the mixer.",
        matters_if=lambda config: config.attention.mixer != "softmax",
    )
    block_size: int = in_blocks(64, "Tokens in a block.", at_least=1)
    num_window: int = sparse(3, "Blocks in the window; odd.", at_least=1)
    num_global: int = in_blocks(2, "Blocks that see, and are seen by, all.", at_least=0)
    num_extra: int = setting(
        3,
        "Blocks that the selector picks for each row.",
        at_least=0,
        matters_if=lambda config: config.attention.graph not in ("dense", "none"),
    )
    remainder: bool = in_blocks(
        False, "Let each unselected block stand in as one key.", kw_only=True
    )
    cross_graph: str = setting(
        "dense", "The selector of the blocks that each token of a summary reads.", kw_only=True
    )
    cross_graph_options: dict[str, Any] = options(help="An option of that selector.")
    cross_blocks: int = setting(
        8,
        "How many blocks such a token reads, the global ones included.",
        at_least=1,
        kw_only=True,
        matters_if=lambda config: config.attention.cross_graph != "dense",
    )
    fused: bool = setting(
        True, "Use the CPU's or GPU's attention kernels where they apply.", kw_only=True
    )
    rounds: int = setting(
        3, "Rounds of Bayesian optimisation.", at_least=1, option_of=("bayes", "rounds")
    )
    acquisition: str = setting(
        "ucb",
        "How the Bayesian selector ranks blocks.",
        choices=("ucb", "ei", "thompson", "mean"),
        option_of=("bayes", "acquisition"),
    )
    aft_form: str = setting(
        "relative",
        "AFT's position bias.",
        choices=("relative", "full", "local", "simple", "conv"),
        option_of=("aft", "form"),
    )
    aft_rank: int = setting(
        64, "Rank of the bias in AFT-full and AFT-local.", at_least=1, option_of=("aft", "rank")
    )
    aft_window: int = setting(
        32,
        "In AFT-local and AFT-conv, the bias is 0 from this distance on.",
        at_least=2,
        option_of=("aft", "window"),
    )


@dataclass(frozen=True)
class TrainConfig:
    """Fine-tuning, or training from scratch."""

    steps: int = setting(20, "Optimiser steps.", at_least=0)
    documents: int = setting(
        0, "Learn from only the first so many documents; 0 for all.", at_least=0, kw_only=True
    )
    batch_size: int = setting(1, "The most documents in one forward pass on a device.", at_least=1)
    accumulate: int = setting(1, "Batches in one step, which the devices share out.", at_least=1)
    optimizer: str = setting("adam", "The update rule.", choices=("adam", "adamw", "adafactor"))
    learning_rate: float = setting(1e-3, "The peak rate, at the end of the warm-up.", above=0)
    schedule: str = setting(
        "cosine", "Decay to 0, or as 1 / sqrt(step).", choices=("cosine", "noam")
    )
    warmup_steps: int = setting(3, "Steps of linear warm-up.", at_least=0)
    weight_decay: float = setting(0.01, "AdamW's decay of matrices.", at_least=0)
    beta2: float = setting(
        0.999, "Adam's and AdamW's decay of squared gradients.", above=0, below=1, kw_only=True
    )
    label_smoothing: float = setting(0.0, "Target mass spread evenly.", at_least=0, below=1)
    clip_norm: float = setting(1.0, "The largest gradient norm; 0 for no limit.", at_least=0)
    dropout: float = setting(0.0, "On embeddings, sublayers and hidden units.", at_least=0, below=1)
    remat: bool = setting(False, "Recompute each layer in the backward pass, to save memory.")
    log_every: int = setting(
        1, "Steps between waits for the device, to log.", at_least=1, changes="nothing"
    )
    checkpoint_every: int = setting(
        10, "Steps between checkpoints; 0 for the last.", at_least=0, changes="nothing"
    )
    eval_every: int = setting(
        10, "Steps between validation losses; 0 for none.", at_least=0, changes="nothing"
    )
    eval_examples: int = setting(
        4, "Validation documents in that loss.", at_least=1, changes="nothing"
    )
    profile_steps: int = setting(
        0, "Steps in a profiler trace; 0 for no trace.", at_least=0, changes="nothing"
    )


@dataclass(frozen=True)
class ParallelConfig:
    """How training is spread over devices. None of it changes what is computed."""

    devices: int = setting(
        0, "The most devices that a process trains on; 0 for all.", at_least=0, changes="nothing"
    )
    shard_state: bool = setting(
        False,
        "Divide the weights and the optimiser's state among the devices too.",
        changes="nothing",
    )
    timeout_seconds: int = setting(
        100,
        "Several processes end once one has been silent for this long.",
        at_least=5,
        changes="nothing",
    )


@dataclass(frozen=True)
class DecodeConfig:
    """How a summary is searched for."""

    beams: int = decoding(1, "Hypotheses kept; 1 is greedy.", at_least=1)
    min_length: int = decoding(100, "Tokens before a summary may end.", at_least=0)
    max_length: int = decoding(150, "The most tokens, counting the end token.", at_least=1)
    length_penalty: float = decoding(0.8, "Beam search's exponent, alpha.", at_least=0)
    penalty_form: str = decoding(
        "gnmt", "((5 + length) / 6) ** alpha, or length ** alpha.", choices=("gnmt", "power")
    )
    no_repeat_ngram: int = decoding(3, "No run of this many tokens repeats; 0 is off.", at_least=0)
    stopping: str = decoding(
        "exact",
        "Beam search ends when no live beam can win, or as under Hugging Face's early_stopping.",
        choices=("exact", "never", "heuristic", "early"),
    )
    force_end: bool = decoding(False, "Make the last token of the longest summary the end token.")
    pad_short: bool = decoding(
        True, "Apply min_length even to an article of fewer than twice as many tokens."
    )
    precision: str = decoding(
        "float32",
        "int8 rounds the weights and the encoder's keys and values. float32 rounds nothing.",
        choices=("float32", "int8"),
    )
    batch_size: int = decoding(1, "Papers that each device summarizes at a time.", at_least=1)


@dataclass(frozen=True)
class EvalConfig:
    """The documents that are summarized and scored."""

    split: str = sampling("test", "Tune on validation, and report on test.", choices=SPLITS)
    num_examples: int = sampling(110, "Size of the sample; 0 for the whole split.", at_least=0)
    seed: int = sampling(0, "Draws the sample, which all runs share.", at_least=0)
    timing_papers: int = timing(
        3, "Papers that are also timed at several lengths; 0 for none.", at_least=0
    )
    timing_lengths: int = timing(
        4, "Those lengths: data.max_input_length, its half, and so on.", at_least=2
    )
    timing_tokens: int = timing(32, "The fixed length of those papers' summaries.", at_least=1)
    metrics: tuple[str, ...] = setting(
        ("rouge1", "rouge2", "rougeL", "rougeLsum"),
        "novel_bigrams, repetition or module:function. ROUGE is always scored.",
        changes="scoring",
        read_by_all=True,
    )


@dataclass(frozen=True)
class ReportConfig:
    """The questions that a study sets out to answer. Any other comparison is exploratory."""

    primary_metric: str = harmless("rouge1", "Ranks the arms: one of eval.metrics, or loss.")
    baseline: str = harmless("", "The arm that the others are compared with.")
    comparisons: tuple[str, ...] = harmless(
        (), "The planned ones, each as 'A vs B'. By default, each arm against the baseline."
    )


@dataclass(frozen=True)
class ExtractConfig:
    """Choosing from the article's own text."""

    method: str = setting(
        "identity",
        "Ranks the paragraphs before a model reads them, or an extractive arm's sentences.",
        choices=("identity", "tfidf", "textrank", "sumbasic", "oracle", "random"),
    )
    sentences: int = decoding(6, "In a summary by BertSum, XLNet or an extractive arm.", at_least=1)


@dataclass(frozen=True)
class BertSumConfig:
    """BertSum: a BERT encoder, and a small transformer over its sentences."""

    head: str = setting("plain", "What reads the sentences.", choices=("plain", "dual", "conv"))
    freeze: bool = setting(False, "Train the head alone, on vectors that are computed once.")
    window: int = setting(512, "The most tokens that the encoder reads at a time.", at_least=8)
    head_layers: int = setting(2, "Layers of each transformer over sentences.", at_least=1)
    head_mlp_width: int = setting(2048, "Hidden size of their feed-forward layers.", at_least=1)
    normalise_sums: bool = setting(True, "Give the dual head's summed vectors one length.")
    labels: int = setting(5, "The most sentences that the oracle labels.", at_least=1)
    block_trigrams: bool = decoding(True, "Skip a sentence that repeats a trigram of the summary.")


@dataclass(frozen=True)
class XLNetConfig:
    """XLNet: permutation language modelling, over segments with a memory."""

    segment: int = setting(512, "Tokens read at a time.", at_least=2)
    memory: int = setting(384, "Earlier tokens whose states each layer keeps.", at_least=0)
    predict_one_in: int = setting(6, "Partial prediction's K: 1 / K are targets.", at_least=2)


@dataclass(frozen=True)
class DmcaConfig:
    """T-D and T-DMCA: a decoder over the article and its summary."""

    layers: str = setting("LMLML", "A letter for each: Local, Memory-compressed or Full attention.")
    block_size: int = setting(256, "Tokens in a local layer's block.", at_least=1)
    compression: int = setting(3, "Kernel and stride of the convolution.", at_least=1)
    experts: int = setting(0, "In the middle layer's mixture; 0 for none.", at_least=0)
    experts_used: int = setting(2, "Experts that each token goes to.", at_least=2)
    unfused: bool = setting(False, "Hold all attention weights in memory, as the paper's T-D did.")


@dataclass(frozen=True)
class RunConfig:
    """All that one arm needs."""

    system: str = setting(
        "transformer", "Set by each arm: a built-in system or module:Class.", read_by_all=True
    )
    system_options: dict[str, Any] = options(help="An option of the system.", read_by_all=True)
    display_name: str = harmless("", "What the report calls the arm.", kw_only=True)
    predictions: str = decoding(
        "",
        "Set by --predictions: the file that an outside arm's summaries are in.",
        fingerprint="outside summaries",
        is_path=True,
        kw_only=True,
    )
    lead_sentences: int = decoding(6, "The N of Lead-N.", at_least=1)
    quick_compile: bool = setting(False, "Compile sooner and run slower: not for timings.")
    compile_cache: bool = harmless(
        True, "Keep a run's compiled programs, for when it resumes.", kw_only=True
    )
    take_turns: bool = harmless(
        False,
        "Runs that share a work folder and a host take turns at whatever is timed.",
        kw_only=True,
    )
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    attention: AttentionConfig = field(default_factory=AttentionConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig, kw_only=True)
    decode: DecodeConfig = field(default_factory=DecodeConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    report: ReportConfig = field(default_factory=ReportConfig, kw_only=True)
    extract: ExtractConfig = field(default_factory=ExtractConfig, kw_only=True)
    bertsum: BertSumConfig = field(default_factory=BertSumConfig, kw_only=True)
    xlnet: XLNetConfig = field(default_factory=XLNetConfig, kw_only=True)
    dmca: DmcaConfig = field(default_factory=DmcaConfig, kw_only=True)


@dataclass(frozen=True)
class StudyConfig(RunConfig):
    """The settings that the arms share, the arms, and what each of them changes."""

    arms: tuple[str, ...] = setting(
        ("aft", "bigbird", "aft_sparse", "bayes", "aft_bayes", "full", "lead"),
        "Built-in arms, names under overrides, or ARM@field=value.",
    )
    seeds: tuple[int, ...] = setting(
        (0,), "One run of each arm for each seed.", at_least=0, below=2**31
    )
    sweep_split: str = setting(
        "validation",
        "Stands in for eval.split in a study with a sweep.",
        choices=SPLITS,
        kw_only=True,
    )
    overrides: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each arm, values under dotted field names."""
    sweep: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    """For each dotted field name, the values to try. `arms` then lists each as an arm."""
