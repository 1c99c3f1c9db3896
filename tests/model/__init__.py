"""Tests of `graphlab.model`."""
