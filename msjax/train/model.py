"""`Model`: a file's pure functions, with the state that they work on."""

import fnmatch
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, Literal, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from msjax import schema
from msjax.errors import ArgumentError
from msjax.graph import Graph, Program, State, export, precision, transfer
from msjax.graph.batch_size import with_batch_size
from msjax.schema import TensorSpec
from msjax.schema.file import Source
from msjax.schema.primitive import suggestion
from msjax.schema.progress import Progress
from msjax.train import data_faults, evaluation, fitting
from msjax.train.callbacks import Callback
from msjax.train.feed import Feed
from msjax.train.habits import explaining_habits
from msjax.train.inputs import arrange
from msjax.train.own_nodes import OwnNodes
from msjax.train.placement import Placement
from msjax.train.schedules import Schedule, require_running
from msjax.train.stepping import Stepper
from msjax.train.variables import Variables
lazy from msjax.train.fine_tuning import FineTuning, labelled_batcher

type BatchAxis = int | Mapping[str, int] | None


def load(
    source: Source,
    *,
    seed: int | None = None,
    batch_axis: BatchAxis = None,
    mesh: Mesh | None = None,
    compute_dtype: Any = None,
    backbone: Source | None = None,
    joins: Mapping[str, str] | None = None,
) -> Model:
    """Load a training or an inference file, from its path or its bytes.

    Args:
        seed: Decides dropout's masks and the shuffling. By default a saved model keeps its own.
        batch_axis: The axis that holds the samples, for all data inputs or by input name. By
            default it is found from the graph.
        mesh: Train data-parallel on these devices.
        compute_dtype: "bfloat16" runs convolutions and matrix products in that dtype.
        backbone: A file whose predictions are the data inputs of this one. `fit` leaves it fixed.
        joins: This file's input names to the backbone's output names, if shapes do not tell.
    """
    file = schema.read(source)
    graph = Graph(file if backbone is None else transfer.stack(schema.read(backbone), file, joins))
    program = Program(precision.computing_in(graph, compute_dtype))
    return Model(program, seed=seed, batch_axis=batch_axis, mesh=mesh)


class Model:
    """A `.ms` file that can train and predict. Inputs go by position or by their names.

    `train_step` and `fit` run in train mode; `predict` and `evaluate` in eval mode. A copy,
    shallow or deep, trains on its own. To store a model, `save` it.
    """

    program: Program
    placement: Placement
    seed: int
    epoch: int
    rate_from: str | None  # what decides the rate in the running `fit`

    def __init__(
        self,
        program: Program,
        *,
        seed: int | None = None,
        batch_axis: BatchAxis = None,
        mesh: Mesh | None = None,
    ) -> None:
        saved_seed, self._first_step, self.epoch = Progress.of(program.graph.file)
        self.seed = saved_seed if seed is None else seed
        if not 0 <= self.seed < 2**31:
            raise ArgumentError(f"seed must lie in [0, 2**31), got {seed}")
        self.placement = Placement(mesh)
        self._rate_set_by: Literal["file", "user", "schedule"] = "file"
        self.rate_from = None
        self._predict = self.placement.jit(program.predict)
        self._feed = Feed(program, self._predict, batch_axis)
        self._use(program)

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuse a setting such as `lr`, which would have no effect."""
        if not (name.startswith("_") or hasattr(type(self), name) or name in Model.__annotations__):
            raise AttributeError(
                f"a Model has no {name!r}; you can set learning_rate, step or variables[name]"
            )
        super().__setattr__(name, value)

    def __copy__(self) -> Model:
        twin = object.__new__(type(self))
        # The rest is never changed in place, so the two share it, and their compiled programs.
        vars(twin).update(vars(self), state=jax.tree.map(jnp.copy, self.state), rate_from=None)
        return twin

    def __deepcopy__(self, memo: Any) -> Model:
        return self.__copy__()

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("a Model is no function: call `predict`, or for Flax use `msjax.nnx.load`")

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Model cannot be pickled; use `save` and `msjax.load`")

    def __repr__(self) -> str:
        kind = "inference" if self.program.roles.loss is None else "training"
        inputs = ", ".join(f"{spec.name!r} {spec.shape}" for spec in self.inputs)
        return f"<Model for {kind}: {inputs}; {len(self.variables)} variables, epoch {self.epoch}>"

    def _use(self, program: Program) -> None:
        self.program, jit = program, self.placement.jit
        self._train_step = Stepper(program, self.placement)
        self._gradients, self._apply = jit(program.gradients), jit(program.apply_gradients)
        self._own_nodes = OwnNodes(program, self._feed, self.placement)
        self._optimizer: tuple[Any, Any] = None, None  # the last Optax optimizer and its state

    @cached_property
    def state(self) -> State:
        """The current state of `program`. The next `train_step` takes over its buffers."""
        return self.placement.replicate(self.program.init(self.seed, self._first_step))

    @property
    def variables(self) -> Variables:
        """Weights, statistics and optimizer state, by the file's names and in its layouts."""
        return Variables(self)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The file's inputs, targets included, with their names and shapes."""
        return tuple(map(self.program.graph.spec, self.program.graph.inputs))

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The file's outputs. In a training file that is the loss; see `predictions`."""
        return tuple(map(self.program.graph.spec, self.program.graph.outputs))

    @property
    def predictions(self) -> tuple[TensorSpec, ...]:
        """What `predict` returns, at the file's batch size."""
        return self._feed.predictions

    @property
    def learning_rate(self) -> float:
        """The first optimizer's rate. Setting it sets them all, with no recompilation."""
        return self._rate_in(self.state.variables)

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        if self.rate_from:
            raise ArgumentError(f"a callback set the rate, which comes from {self.rate_from}")
        if np.asarray(rate).dtype.kind not in "fiu" or np.size(rate) != 1:
            raise ArgumentError(
                f"the learning rate is one number, got {rate!r}; a schedule goes to `fit`"
            )
        if not 0 <= rate < math.inf:
            raise ArgumentError(f"the learning rate must be finite and at least 0, got {rate}")
        self.variables.update(self.program.with_learning_rate(self.state.variables, rate))
        self._rate_set_by = "user"

    def _rate_in(self, variables: Mapping[str, Any]) -> float:
        graph = self.program.graph
        (rate,), _ = graph.run(graph.bind(variables, ()), self.program.learning_rates()[:1])
        return rate.item()

    def _check_leftover_rate(self) -> None:
        """Of a rate that the user has not set, and that a schedule may have run down."""
        advice = "as at the end of a schedule; set `learning_rate` (--learning-rate)"
        if self.program.is_stalled(self.state.variables):
            raise ArgumentError(
                f"nothing would be learnt: the learning rate is {self.learning_rate:.2g}, {advice}"
            )
        if self._rate_set_by == "schedule" and self.learning_rate < 0.01 * self._rate_in(
            self.program.graph.initial_variables()
        ):
            warnings.warn(
                f"the learning rate is only {self.learning_rate:.2g}, {advice}", stacklevel=4
            )

    @contextmanager
    def _rate_owned_by(self, owner: str | None) -> Iterator[None]:
        self.rate_from = owner
        try:
            yield
        finally:
            self.rate_from = None

    @property
    def step(self) -> int:
        """How many updates there have been. It decides a schedule's rate and dropout's masks."""
        return int(np.asarray(self.state.random)[1])

    @step.setter
    def step(self, step: int) -> None:
        if not isinstance(step, int | np.integer) or not 0 <= step < 2**30:
            raise ArgumentError(f"step must be a whole number in [0, 2**30), got {step!r}")
        random = self.placement.replicate(np.array([self.seed, step], np.int32))
        self.state = self.state._replace(random=random)

    def freeze(self, *patterns: str) -> None:
        """Train no variable that matches one of the shell-style patterns, and all the others."""
        frozen: list[str] = []
        for pattern in patterns:
            if not isinstance(pattern, str):
                raise ArgumentError(f"each pattern is an argument of its own, got {pattern!r}")
            found = [n for n in self.variables if n == pattern or fnmatch.fnmatchcase(n, pattern)]
            if not found:
                hint = suggestion(pattern, self.variables) or "; `msjax inspect` lists their names"
                raise ArgumentError(f"no variable matches {pattern!r}{hint}")
            frozen += found
        self._use(Program(self.program.graph, frozen))

    def train_step(self, *inputs: Any, **named: Any) -> Array:
        """Train on one batch of the file's shapes, and return its loss from before the update.

        The loss has the shape that the file gives it, which may be per sample.
        """
        self.state, loss = self._train_step(self.state, self._batch(inputs, named))
        return loss

    def gradients(self, *inputs: Any, **named: Any) -> dict[str, Array]:
        """What each weight's optimizer would get for one batch. Nothing is updated."""
        return self._gradients(self.state, self._batch(inputs, named))[1]

    def apply_gradients(self, gradients: Mapping[str, Any]) -> None:
        """Take one optimizer step with a gradient for each trained weight, by its name."""
        self.state = self._apply(self.state, dict(gradients))

    def predict(self, *inputs: Any, **named: Any) -> Any:
        """The predictions for any number of samples: a NumPy array, or a tuple of several.

        The inputs may also come as one tuple, or as a generator or loader of batches.
        """
        run = partial(self._predict, self.state.variables)
        arrays = tuple(map(np.array, evaluation.predict(run, self._feed, inputs, named)))
        if any(np.abs(array).max(initial=0) > data_faults.MAX_BYTE for array in arrays):
            data_faults.warn_if_unscaled("the predictions are huge", (inputs, named))
        return arrays[0] if len(arrays) == 1 else arrays

    def evaluate(self, data: Any, *more: Any) -> dict[str, float]:
        """The "loss" of a training file, and the "accuracy" if the graph classifies.

        `data` is as for `fit`, or the first of its arrays. An inference file takes its inputs and
        then class labels.
        """
        data = (data, *more) if more else data
        feed, variables = self._feed, self.state.variables
        if self.program.roles.loss is None:
            scores = evaluation.classify(partial(self._predict, variables), feed, data)
        else:
            scores = self._own_nodes.evaluate(variables, data)
        is_spoilt = not math.isfinite(scores.get("loss", 0))
        if is_spoilt and (cause := data_faults.not_finite(feed.batcher, data)):
            warnings.warn(cause, stacklevel=2)
        if scores.get("loss", 0) > data_faults.HUGE_LOSS or scores.get("accuracy", 1) < 0.5:
            data_faults.warn_if_unscaled("the score is poor", data)
        return scores

    @explaining_habits
    def fit(
        self,
        data: Any,
        epochs: int = 1,
        *,
        validation: Any = None,
        shuffle: bool = True,
        schedule: Schedule | None = None,
        virtual_batch: int = 1,
        callbacks: Sequence[Callback] = (),
        progress: bool | None = None,
    ) -> fitting.History:
        """Train by the file's own nodes. Returns each epoch's "loss" and "accuracy" in lists.

        Args:
            data: A tuple of arrays of any length, a mapping of them by input name, or an iterable
                of such batches. A last short batch is filled up with the epoch's first samples.
            validation: Data to evaluate after each epoch, as "val_loss" and "val_accuracy".
                A share such as 0.2 holds that many samples out of `data`, always the same ones.
            shuffle: Draw a new order for arrays in each epoch. An iterable keeps its own.
            schedule: An Optax schedule, from `step` to the learning rate. The model keeps the
                last rate that it gave.
            virtual_batch: Update once for this many batches, with their mean gradient.
            callbacks: See `msjax.train.callbacks`.
            progress: Show a bar and a line per epoch; by default on a terminal or in a notebook.
        """
        self.program.loss_tensor()
        if virtual_batch < 1:
            raise ArgumentError(f"virtual_batch must be at least 1, got {virtual_batch}")
        if schedule is not None:
            require_running(schedule, self.step)
            self._rate_set_by = "schedule"
        elif self._rate_set_by != "user":
            self._check_leftover_rate()
        trainer = self._own_nodes.trainer(schedule, virtual_batch, lambda: self.state)
        with self._rate_owned_by(None if schedule is None else "the schedule"):
            return fitting.fit(
                self, trainer, data, epochs, validation, shuffle, callbacks, progress
            )

    @explaining_habits
    def fine_tune(
        self,
        data: Any,
        epochs: int = 1,
        *,
        loss: Callable[[Any, Array], Array],
        optimizer: Any,
        batch_size: int | None = None,
        validation: Any = None,
        shuffle: bool = True,
        callbacks: Sequence[Callback] = (),
        progress: bool | None = None,
    ) -> fitting.History:
        """Train the forward part of any file, with `loss(predictions, targets)` and Optax.

        `data` has the model's data inputs and then the targets. `batch_size` is a multiple of
        the file's, and the other options are as in `fit`. The state of one optimizer object lasts
        from call to call, but `save` does not keep it.
        """
        data = list(data) if isinstance(data, Iterator) else data
        tuning = FineTuning(self.program, self._feed, loss, optimizer)
        batcher = labelled_batcher(self._feed, data)
        group, rest = divmod(batcher.size if batch_size is None else batch_size, batcher.size)
        if rest or group < 1:
            raise ArgumentError(
                f"batch_size must be a multiple of the file's {batcher.size}, got {batch_size}"
            )
        known = self._optimizer[0] is optimizer
        self.state = before = self.state._replace(
            optimizer=self._optimizer[1] if known else tuning.init(self.state)
        )
        try:
            trainer = tuning.trainer(batcher, group, self.placement, lambda: self.state)
            with self._rate_owned_by("the Optax optimizer"):
                history = fitting.fit(
                    self, trainer, data, epochs, validation, shuffle, callbacks, progress
                )
        finally:
            self._optimizer = optimizer, self.state.optimizer
            self.state = self.state._replace(optimizer=None)
        tuning.warn_if_idle(before, self.state)
        return history

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        inference: bool = False,
        batch_size: int | None = None,
    ) -> None:
        """Write a file atomically: one that resumes exactly, or one for inference alone.

        Only the second can have another `batch_size`. In a multi-process run, the first process
        writes the file.
        """
        variables = jax.device_get(self.state.variables)
        if inference:
            file = export.inference_file(self.program, variables)
        else:
            progress = Progress(self.seed, self.step, self.epoch)
            file = progress.stored_in(export.training_file(self.program.graph, variables))
        if batch_size is not None:
            file = with_batch_size(file, self._feed.batch_axes, batch_size)
        if self.placement.mesh is None or jax.process_index() == 0:
            schema.write(file, path)

    def _batch(self, positional: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        self.program.loss_tensor()
        inputs = self._feed.inputs
        batch = [
            each.batch(v)
            for each, v in zip(inputs, arrange(inputs, positional, named), strict=True)
        ]
        if self.placement.mesh is not None:
            return self.placement.split(batch, self._feed.batcher.axes)
        # The step runs in the background, while the caller may already refill its buffers.
        return [array.copy() if isinstance(array, np.ndarray) else array for array in batch]
