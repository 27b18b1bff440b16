"""Predictions and metrics for any number of samples, from a graph of one batch size."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from msjax.errors import DataError
from msjax.train.batches import Batcher, is_stream, started
from msjax.train.feed import Feed
from msjax.train.inputs import arrange
from msjax.train.metrics import Accuracy


def batches(batcher: Batcher, data: Any) -> Iterator[tuple[list[np.ndarray], int]]:
    """Each batch, and how many of its samples are new."""
    for arrays, samples in batcher.chunks(data):
        for index, start in enumerate(range(0, samples, batcher.size)):
            yield [array[index] for array in arrays], min(batcher.size, samples - start)


def predict(
    run: Callable[..., Sequence[Any]], feed: Feed, inputs: Sequence[Any], named: Mapping[str, Any]
) -> Sequence[Any]:
    """What `run` gives for the arguments of `Model.predict`."""
    if len(inputs) == 1 and not named and not hasattr(only := inputs[0], "shape"):
        if isinstance(only, tuple) and all(hasattr(each, "shape") for each in only):
            inputs = only
        elif isinstance(only, Iterable) and not isinstance(only, Sequence | Mapping):
            return _in_batches(run, feed, (_without_targets(feed, batch) for batch in only))
    given = zip(feed.data, arrange(feed.data, inputs, named), strict=True)
    pairs = [(each, v if hasattr(v, "shape") else each.array(v)) for each, v in given]
    if all(each.spec.admits(tuple(value.shape)) for each, value in pairs):
        return run([each.batch(value) for each, value in pairs])
    return _in_batches(run, feed, tuple(value for _, value in pairs))


def _without_targets(feed: Feed, batch: Any) -> Any:
    """So that the loader for `fit` serves too. An inference file's targets come last."""
    kept = [not each.is_target for each in feed.inputs]
    kept += [False] * all(kept)
    is_labelled = isinstance(batch, tuple | list) and len(batch) == len(kept)
    return tuple(itertools.compress(batch, kept)) if is_labelled else batch


def _in_batches(run: Callable[..., Sequence[Any]], feed: Feed, data: Any) -> list[np.ndarray]:
    """Run the graph at its own batch size, and join the real samples' predictions."""
    axes = feed.required_axes.predictions
    parts = [
        [np.zeros(spec.shape or (), spec.dtype).take([], axis.position)]
        for spec, axis in zip(feed.predictions, axes, strict=True)
    ]
    pending = [(run(batch), count) for batch, count in batches(feed.data_batcher, data)]
    for outputs, count in pending:
        for part, output, axis in zip(parts, outputs, axes, strict=True):
            part.append(np.asarray(output).take(range(count * axis.rows), axis.position))
    return [np.concatenate(part, axis.position) for part, axis in zip(parts, axes, strict=True)]


def evaluate(run: Callable[..., dict[str, Any]], batcher: Batcher, data: Any) -> dict[str, float]:
    """The mean of what `run` measures for each batch, with every sample counted once.

    A short batch is filled up with its first sample. The measures are sums over samples, so
    that sample's share is known from a batch of nothing else, and can be taken out again.
    """
    weighted: list[tuple[float, dict[str, Any]]] = []
    for batch, count in batches(batcher, data):
        if count < batcher.size:
            weighted.append((count - batcher.size, run(_filled(batcher, batch, 1))))
            batch = _filled(batcher, batch, count)
        weighted.append((batcher.size, run(batch)))
    if not weighted:
        raise DataError("there are no samples to evaluate")
    total = sum(weight for weight, _ in weighted)
    means = {
        name: float(
            sum(
                weight * np.asarray(measures[name], np.float64).mean()
                for weight, measures in weighted
            )
            / total
        )
        for name in sorted(weighted[0][1], reverse=True)
    }
    return {name: mean for name, mean in means.items() if name == "loss" or not np.isnan(mean)}


def classify(run: Callable[..., Sequence[Any]], feed: Feed, data: Any) -> dict[str, float]:
    """The accuracy of what `run` predicts, on data that end in class labels."""
    advice = "; an inference file has no loss, so score other targets yourself from `predict`"
    first = data
    if is_stream(data, len(feed.data) + 1):
        first = next(rest := started(data), None)
        data = itertools.chain([first], rest)
    last = list(first)[-1:] if isinstance(first, tuple | list) else []
    labels = [first.get("labels")] if isinstance(first, Mapping) else last
    channels_first = any(map(feed.has_pixel_classes, labels))
    batcher = feed.class_batcher(advice, channels_first)
    accuracy = Accuracy(batcher.axes[-1], channels_first=channels_first)
    return evaluate(lambda b: {"accuracy": accuracy(run(b[:-1])[0], b[-1])}, batcher, data)


def _filled(batcher: Batcher, batch: list[np.ndarray], count: int) -> list[np.ndarray]:
    """`batch` with the first sample in place of those from `count` on."""
    picked = np.where(np.arange(batcher.size) < count, np.arange(batcher.size), 0)
    chunk = batcher.chunk([view[picked] for view in batcher.samples(batch)], count)
    return [array[0] for array in chunk.arrays]
