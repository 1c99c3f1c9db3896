"""Tests of `graphlab.execution`."""
