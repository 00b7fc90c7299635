import pytest


@pytest.fixture(autouse=True)
def _quick_compilation(quick_compilation):
    """These tests compile hundreds of small programs, and run each only once or twice."""
