"""Training, as every system with weights does it: its card, its batches, and resuming."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from bigbird_jax.data.batches import examples_at
from bigbird_jax.data.corpus import Corpus
from bigbird_jax.data.documents import Document, sample
from bigbird_jax.models.spec import Params, Spec
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.systems.base import Loss, RunContext
from bigbird_jax.systems.predictor import ModelCard
from bigbird_jax.training.checkpoints import Checkpoints
from bigbird_jax.training.loop import Trainer
from bigbird_jax.training.sharding import layout_for
from bigbird_jax.training.step import TrainState, initial_state

# (examples, a number for each that no other step has, whether to pad to the maximum) -> a batch
MakeBatch = Callable[[list[Any], list[int], bool], Any]


class Learner(Protocol):
    """A model in use, which training lends its weights to."""

    @property
    def spec(self) -> Spec:
        """What is trained."""

    def use(self, params: Params) -> None:
        """Sets the weights."""

    def loss(self, document: Document) -> Loss:
        """Of a held-out document."""


def agreed_card(context: RunContext, corpus: Corpus, make: Callable[[], ModelCard]) -> ModelCard:
    """The card in the run's folder, or else a new one. All processes must tokenize alike."""
    folder, hosts = context.folder, context.hosts
    if hosts.leads and not (folder / "model.json").exists():
        make().save(folder)
    card = ModelCard.load(folder) if hosts.leads else make()
    if hosts.count > 1:
        ids = card.tokenizer.encode_all([corpus.splits["train"][0].article])
        if any(theirs != ids for theirs in hosts.gather(ids)):
            raise UserError("The processes' tokenizers differ. Install the same versions.")
    return card


class Fitting:
    """One run's training of one learner."""

    def __init__(self, context: RunContext, learner: Learner) -> None:
        self._context, self._learner, self._train = context, learner, context.config.train
        self._layout = layout_for(context.config, context.hosts)
        self._checkpoints = Checkpoints(context.folder / "checkpoints")

    def run(
        self,
        corpus: Corpus,
        examples: Sequence[Any],
        make_batch: MakeBatch,
        first_params: Callable[[], Params],
        rehearse: Callable[[], object],
    ) -> bool:
        """Leaves the learner with its final weights, and returns whether it learned just now.

        `rehearse` summarizes once beforehand, so that what would fail after the training, or not
        fit in memory, does so before it.
        """
        context, train = self._context, self._train
        held_out = list(sample(corpus.splits["validation"], train.eval_examples, 0))
        trainer = Trainer(
            self._learner.spec,
            train,
            functools.partial(self._own_batch, examples, make_batch),
            functools.partial(self._validation_loss, held_out),
            self._checkpoints,
            context.clock,
            context.monitor,
            self._layout,
        )
        state, is_new = self._start(first_params)
        if is_new and not train.steps:
            trainer.save(state)
        changed = is_new or int(state.step) < train.steps
        with self._predicting(state.params), context.clock.measure():
            rehearse()
        self._learner.use(self._layout.whole(trainer.train(state).params))
        return changed

    def _start(self, first_params: Callable[[], Params]) -> tuple[TrainState, bool]:
        """The state to train from, and whether it is a new one. The leader's holds for all."""
        spec, clock, layout = self._learner.spec, self._context.clock, self._layout
        begin = functools.partial(initial_state, self._train, precision=spec.precision)
        like = jax.eval_shape(lambda: begin(spec.init()))
        restored = self._checkpoints.restore(like) if layout.hosts.leads else None
        if layout.hosts.any(restored is not None):
            if restored:
                clock.resume(restored[1])
            return layout.place(restored[0] if restored else like), False
        with clock.measure("train_seconds"):
            params = layout.place(first_params() if layout.hosts.leads else like.params)
            start = clock.compiled(begin, donate_argnums=0, out_shardings=layout.shardings(like))
            return jax.block_until_ready(start(params)), True

    def _own_batch(self, examples: Sequence[Any], make_batch: MakeBatch, step: int) -> Any:
        """This process's rows of a step. It reads no other process's documents."""
        count = self._train.batch_size * self._train.accumulate
        rows = self._layout.own_rows(self._train)
        chosen = examples_at(
            step, range(len(examples))[: self._train.documents or None], count, self._context.seed
        )
        # A row past the end is a real document, which keeps attention finite, with no loss.
        own = [examples[chosen[min(row, count - 1)]] for row in rows]
        # Several processes must pad alike, and none knows the lengths of the others' documents.
        batch = make_batch(own, [step * count + row for row in rows], self._context.hosts.count > 1)
        is_real_Bx1 = np.array(rows)[:, None] < count
        return batch._replace(target_mask_BxT=batch.target_mask_BxT & is_real_Bx1)

    @contextlib.contextmanager
    def _predicting(self, params: Params) -> Iterator[None]:
        """Lends the learner whole weights, and frees a gathered copy again for the training."""
        self._learner.use(self._layout.whole(params))
        yield
        if self._layout.shard_state:
            self._learner.use({})

    def _validation_loss(self, documents: Sequence[Document], params: Params) -> float:
        with self._predicting(params):
            pairs = self._context.hosts.map(self._learner.loss, documents)
            losses = [Loss(*pair) for pair in pairs]
        return sum(loss.nats for loss in losses) / max(sum(loss.tokens for loss in losses), 1)
