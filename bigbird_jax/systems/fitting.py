"""Training, as every system with weights does it: its batches, its devices, and resuming."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from bigbird_jax.data.batches import examples_at
from bigbird_jax.data.corpus import Corpus
from bigbird_jax.data.documents import Document, sample
from bigbird_jax.models.spec import Params
from bigbird_jax.training.checkpoints import checkpoints_for
from bigbird_jax.training.loop import Trainer
from bigbird_jax.training.sharding import layout_for
from bigbird_jax.training.step import TrainState, initial_state

if TYPE_CHECKING:
    from bigbird_jax.systems.model import ModelSystem


class Fitting:
    """One run's training of its system."""

    def __init__(self, system: "ModelSystem") -> None:
        self._system, self._context, self._train = system, system.context, system.config.train
        self._layout = layout_for(system.config, system.context.hosts)
        self._checkpoints = checkpoints_for(system.context.folder / "checkpoints", self._layout)

    def run(self, corpus: Corpus, first_params: Callable[[], Params]) -> bool:
        """Leaves the system with its final weights, and returns whether it learned just now."""
        system, context, train = self._system, self._context, self._train
        held_out = list(sample(corpus.splits["validation"], train.eval_examples, 0))
        trainer = Trainer(
            system.spec,
            train,
            functools.partial(self._own_batch, system.examples(corpus) if train.steps else []),
            functools.partial(self._validate, held_out),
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
            system.rehearse()
        system.use(self._layout.whole(trainer.train(state).params))
        return changed

    def _start(self, first_params: Callable[[], Params]) -> tuple[TrainState, bool]:
        """The state to train from, and whether it is a new one. The leader's holds for all."""
        spec, clock, layout = self._system.spec, self._context.clock, self._layout
        begin = functools.partial(initial_state, self._train, precision=spec.precision)
        like = jax.eval_shape(begin, spec.shapes)
        if restored := self._checkpoints.restore(like):
            clock.resume(restored[1])
            return layout.place(restored[0]), False
        with clock.measure("train_seconds"):
            params = layout.place(first_params() if layout.hosts.leads else like.params)
            start = clock.compiled(begin, donate_argnums=0, out_shardings=layout.shardings(like))
            return jax.block_until_ready(start(params)), True

    def _own_batch(self, examples: Sequence[Any], step: int) -> Any:
        """This process's rows of a step. It reads no other process's documents."""
        count = self._train.batch_size * self._train.accumulate
        rows = self._layout.own_rows(self._train)
        chosen = examples_at(step, range(len(examples)), count, self._context.seed)
        # A row past the end is a real document, which keeps attention finite, with no loss.
        own = [examples[chosen[min(row, count - 1)]] for row in rows]
        # Several processes must pad alike, and none knows the lengths of the others' documents.
        draws = [step * count + row for row in rows]
        batch = self._system.batch(own, draws, pad_fully=self._context.hosts.count > 1)
        is_real_Bx1 = np.array(rows)[:, None] < count
        return batch._replace(target_mask_BxT=batch.target_mask_BxT & is_real_Bx1)

    @contextlib.contextmanager
    def _predicting(self, params: Params) -> Iterator[None]:
        """Lends the system whole weights, and frees what it makes of them for the training."""
        self._system.use(self._layout.whole(params))
        yield
        self._system.use({})

    def _validate(self, documents: Sequence[Document], params: Params) -> dict[str, float]:
        with self._predicting(params):
            return self._system.validate(documents)
