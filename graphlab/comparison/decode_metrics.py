"""The errors and the tokens of one decode step."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from graphlab.comparison import metrics
from graphlab.display import format_count
from graphlab.execution.decoding import select_last_logits

type Tokens = int | tuple[int, ...] | None
"""A tuple for a batch of several sequences, and None for a model without logits."""
type TokenDecoder = Callable[[Sequence[int]], list[str]]


class DecodeStepMetrics(NamedTuple):
    """A row of `Diff.decode_step_metrics`."""

    step: int
    status: str
    rel_l2: float
    """Of the last position's logits, or else of the worst output that is no state."""
    state_rel_l2: float
    """Of the worst tensor that passes to the next step."""
    kl_divergence: float = math.nan
    """Of the model's distribution of the next token from the reference's, in nats."""
    token: Tokens = None
    reference_token: Tokens = None
    text: str | None = None
    reference_text: str | None = None


def add_token_metrics(
    row: DecodeStepMetrics,
    logits: np.ndarray,
    reference_logits: np.ndarray,
    decode_tokens: TokenDecoder | None,
) -> DecodeStepMetrics:
    """Return `row` with the metrics of each side's scores for the next token."""
    actual = select_last_logits(logits).astype(np.float64)
    expected = select_last_logits(reference_logits).astype(np.float64)
    tokens = actual.argmax(-1).tolist()
    reference_tokens = expected.argmax(-1).tolist()
    row = row._replace(token=_pack_tokens(tokens), reference_token=_pack_tokens(reference_tokens))
    if decode_tokens is not None:
        row = row._replace(
            text="|".join(decode_tokens(tokens)),
            reference_text="|".join(decode_tokens(reference_tokens)),
        )
    if actual.shape != expected.shape:
        return row._replace(rel_l2=math.inf)
    return row._replace(
        rel_l2=metrics.measure_errors(actual, expected).rel_l2,
        kl_divergence=compute_kl_divergence(actual, expected),
    )


def describe_decode_steps(rows: Sequence[DecodeStepMetrics]) -> str:
    """Return one line on where the tokens first differ."""
    steps = format_count(len(rows), "decode step")
    if rows[0].token is None:
        return f"{steps}, with the state carried between them"
    differing_rows = [row for row in rows if row.token != row.reference_token]
    if not differing_rows:
        return f"{steps}, all with the same token"
    row = differing_rows[0]
    token = row.token if row.text is None else row.text
    reference_token = row.reference_token if row.text is None else row.reference_text
    return (
        f"{steps}, {len(differing_rows)} with another token. The first is step {row.step}: "
        f"{token!r}, where the reference has {reference_token!r}"
    )


def compute_kl_divergence(logits: np.ndarray, reference_logits: np.ndarray) -> float:
    """Return the sum of p log(p / q), with p from the reference, for the worst sequence."""
    with np.errstate(all="ignore"):
        log_p = _compute_log_softmax(reference_logits)
        log_q = _compute_log_softmax(logits)
        terms = np.where(np.isneginf(log_p), 0, np.exp(log_p) * (log_p - log_q))
    return float(np.maximum(terms.sum(-1), 0).max())


def _compute_log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def _pack_tokens(tokens: list[int]) -> Tokens:
    return tokens[0] if len(tokens) == 1 else tuple(tokens)
