"""Tests of `graphlab.deployment`."""
