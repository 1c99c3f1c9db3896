"""Tests of `graphlab.rewriting`."""
