"""Sentences for measuring a sentiment classifier.

A language model wrote and labelled them, so they are model-labelled. Most rest on negation,
contrast or irony, which leaves a classifier near its decision boundary, where quantization shows.
"""

import csv
from pathlib import Path

SENTENCES_PATH = Path(__file__).with_name("sentiment_sentences.tsv")


def read_sentences() -> tuple[list[str], list[int]]:
    """Return the shuffled sentences and their labels: 0 for negative and 1 for positive."""
    with SENTENCES_PATH.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    return [row["text"] for row in rows], [int(row["label"]) for row in rows]
