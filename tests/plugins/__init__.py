"""Tests of extensions from other packages."""
