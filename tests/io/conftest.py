import pytest


@pytest.fixture
def save(tmp_path):
    """Write text or bytes to a new file, exactly as given."""

    def write(content, name="data.csv"):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}-{name}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write
