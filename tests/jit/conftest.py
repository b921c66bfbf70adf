import pytest


@pytest.fixture(autouse=True)
def _compiles(needs_nvrtc):
    """Every test here does."""
