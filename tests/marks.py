"""Marks for single cases of a test."""

import pytest


def slow(*values):
    """A case that takes seconds and differs little from the others. `make test-slow` runs it."""
    return pytest.param(*values, marks=pytest.mark.slow)
