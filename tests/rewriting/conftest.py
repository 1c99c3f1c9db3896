import pytest

import graphlab as gl


@pytest.fixture
def cnn():
    return gl.load(gl.samples.cnn())
