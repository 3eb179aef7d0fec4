"""A small corpus on disk, and the flags of a study that takes seconds."""

import functools
import json
import random

from bigbird_jax.text.tokenizer import Tokenizer

WORDS = ["cells", "grow", "under", "light", "we", "show", "that", "genes", "divide", "slowly"]


def records(count, name="paper"):
    rng = random.Random(name)

    def sentence():
        return " ".join(rng.choices(WORDS, k=6)).capitalize() + "."

    return [
        {
            "id": f"{name}{i}",
            "article": " ".join(sentence() for _ in range(12)),
            "abstract": f"{sentence()} {sentence()}",
        }
        for i in range(count)
    ]


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def write_corpus(folder):
    folder.mkdir(exist_ok=True)
    for split, count in (("train", 6), ("validation", 2), ("test", 4)):
        (folder / f"{split}.jsonl").write_text(json_lines(records(count, split)))
    return folder


@functools.cache
def small_tokenizer():
    return Tokenizer.train([row["article"] for row in records(6)], 290)
