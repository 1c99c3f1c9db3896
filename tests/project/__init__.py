"""Tests of the docs, the notebooks, packaging and whole models."""
