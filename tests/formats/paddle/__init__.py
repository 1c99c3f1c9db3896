"""Tests of `graphlab.formats.paddle`."""
