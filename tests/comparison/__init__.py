"""Tests of `graphlab.comparison`."""
