"""Tests of `graphlab.formats`."""
