"""Tests of `graphlab.formats.torch`."""
