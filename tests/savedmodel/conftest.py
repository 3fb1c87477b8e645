import functools

import pytest


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """Gives the export of a kind in `models.KINDS`, made once. Tests must not change it."""
    from tests.savedmodel import models

    return functools.cache(lambda kind: models.KINDS[kind](tmp_path_factory.mktemp(kind) / "1"))
