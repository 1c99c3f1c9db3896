"""The options that give a command samples, labels, a metric and a budget."""

import argparse
from pathlib import Path
from typing import Any

import graphlab as gl


def add_sample_options(parser: argparse.ArgumentParser) -> None:
    """Add --samples, --labels, --metric and --max-drop. Each is None if it is left out."""
    samples_help = (
        "a directory of input files, which may have a subdirectory for each class, "
        "or a .csv, .tsv, .jsonl or .txt file of texts"
    )
    parser.add_argument("--samples", type=Path, metavar="PATH", help=samples_help)
    labels_help = "a label for each sample; by default labels.csv or the like among the samples"
    parser.add_argument("--labels", type=Path, metavar="FILE", help=labels_help)
    metric_help = "your function of the outputs and the label, in a .py file or a module"
    parser.add_argument("--metric", metavar="FILE:FUNCTION", help=metric_help)
    drop_help = "how far the score may fall below the reference's; 0.01"
    parser.add_argument("--max-drop", type=float, metavar="DROP", help=drop_help)


def read_sample_options(options: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments `samples`, `labels` and `metric`."""
    from graphlab.comparison.sample_files import load_metric, read_samples

    if options.samples is None:
        if options.labels or options.metric:
            raise gl.GraphlabError("--labels and --metric need --samples.")
        return {"samples": None, "labels": None, "metric": None}
    model_path = options.model if isinstance(options.model, Path) else None
    samples, labels = read_samples(options.samples, options.labels, model_path)
    metric = load_metric(options.metric) if options.metric else None
    return {"samples": samples, "labels": labels, "metric": metric}
