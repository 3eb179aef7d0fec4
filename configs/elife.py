"""A study with the controls that a reviewer would ask for: t5-small on eLife papers.

    python -m experiments.grid --config elife --config.data.source=FOLDER

It has not been run, and its learning rate and decoding are not tuned. Settle them first, with
--config.eval.split=validation. docs/results.md describes the corpus.
"""

from ml_collections import ConfigDict

from bigbird_jax.config import default_config

CONTROLS: dict[str, dict[str, dict[str, object]]] = {
    "none": {},
    "pooled": {},
    "bayes_remainder": {"attention": {"graph": "bayes", "remainder": True}},
    "aft_encoder": {"attention": {"mixer": "aft", "softmax_decoder": True}},
    "full_512": {"attention": {"graph": "dense"}, "data": {"max_input_length": 512}},
}


def get_config() -> ConfigDict:
    """The study."""
    config = default_config()
    config.data.update(source="elife", max_input_length=4096, max_target_length=320, num_buckets=1)
    config.train.update(
        steps=595,
        batch_size=2,
        learning_rate=1e-3,
        warmup_steps=40,
        log_every=17,
        checkpoint_every=0,
        eval_every=119,
        eval_examples=16,
    )
    config.decode.update(min_length=200, max_length=320)
    config.eval.update(split="test", num_examples=110, timing_papers=5)
    for name, changes in CONTROLS.items():
        config.overrides[name] = {**changes, "eval": {"timing_papers": 0}}
    config.arms = (*config.arms, *CONTROLS)
    return config
