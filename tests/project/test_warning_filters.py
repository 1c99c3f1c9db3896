"""The warning filters in pyproject.toml."""

import warnings

import pytest


@pytest.mark.parametrize("category", [DeprecationWarning, PendingDeprecationWarning, FutureWarning])
def test_a_deprecation_fails_a_test_unless_a_library_causes_it(category):
    for module in ("graphlab.model.graph", __name__):
        with pytest.raises(category):
            warnings.warn_explicit("deprecated", category, "file.py", 1, module)
    with warnings.catch_warnings(record=True) as recorded_warnings:
        warnings.warn_explicit("deprecated", category, "file.py", 1, "torch.export")
    assert len(recorded_warnings) == 1
