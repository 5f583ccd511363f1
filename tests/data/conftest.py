import pytest

from ncf_fast.data import Interactions


@pytest.fixture
def read(tmp_path):
    """Reads text or bytes from a file of some name."""

    def read(content, name="data.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return Interactions.read(tmp_path / name, **options)

    return read
