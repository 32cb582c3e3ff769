from pathlib import Path

import pytest


@pytest.fixture
def user_file():
    """Write a config file under conf/ in the test's own folder."""

    def write(name, text):
        path = Path("conf", f"{name}.yaml")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    return write
