"""Tests of `graphlab.compatibility`."""
