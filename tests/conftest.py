"""Settings for every test."""

import signal

import pytest

pytest.register_assert_rewrite("tests.support")


@pytest.fixture(autouse=True, scope="session")
def handle_interrupts():
    """Install the default handler, since a shell starts a background job with SIGINT ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
