import pytest

import ope_jax as ope


@pytest.fixture
def read_text(tmp_path):
    def read(text, name="log.csv", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return ope.read(tmp_path / name, **options)

    return read
