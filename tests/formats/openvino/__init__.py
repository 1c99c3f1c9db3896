"""Tests of `graphlab.formats.ncnn`."""
