"""Tests of `graphlab.ui`."""
