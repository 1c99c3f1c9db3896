"""Tests of `graphlab.system`."""
