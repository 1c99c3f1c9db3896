"""Pair samples with their labels."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from graphlab.errors import GraphlabError

_MISSING = object()


def pair_samples[Sample](
    samples: Iterable[Sample], labels: Iterable[Any] | None
) -> Iterator[tuple[Sample, Any]]:
    """Return an iterator over each sample with its label, which is None without `labels`.

    Raises:
        GraphlabError: `labels` is no iterable of labels, or its length is not that of `samples`.
            If either has no length, the iterator raises that.
    """
    if labels is None:
        return ((sample, None) for sample in samples)
    if isinstance(labels, Mapping | str) or not isinstance(labels, Iterable):
        raise GraphlabError(
            f"labels= is a {type(labels).__name__}. Pass a list with one label for each sample."
        )
    if isinstance(samples, Sized) and isinstance(labels, Sized) and len(samples) != len(labels):
        raise GraphlabError(
            f"samples= has {len(samples):,} items, and labels= has {len(labels):,}. "
            "Pass one label for each sample; for a batch, that is an array."
        )
    return _iterate_pairs(samples, labels)


def _iterate_pairs(samples: Iterable[Any], labels: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    pairs = itertools.zip_longest(samples, labels, fillvalue=_MISSING)
    for index, (sample, label) in enumerate(pairs):
        if sample is _MISSING or label is _MISSING:
            parameter_name = "samples" if sample is _MISSING else "labels"
            raise GraphlabError(
                f"{parameter_name}= ends after {index:,} items. Pass one label for each sample."
            )
        if label is None:
            raise GraphlabError(f"The label of sample {index} is None. Label every sample.")
        yield sample, label
