"""Tests of `graphlab.formats.c`."""
