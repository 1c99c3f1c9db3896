"""Tests of `graphlab.formats.pnnx`."""
