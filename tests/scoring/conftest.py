import itertools
import logging

import pytest

from tests import exports


@pytest.fixture
def model(tmp_path):
    """Exports a function of tensors. Each keyword gives an input's (dtype, shape)."""
    paths = (tmp_path / f"model-{number}" for number in itertools.count())
    return lambda function, **specs: exports.export_function(next(paths), function, **specs)


@pytest.fixture(scope="session")
def vector_model(tmp_path_factory):
    return exports.vector_model(tmp_path_factory.mktemp("vector") / "1")


@pytest.fixture(scope="session")
def age_and_city(tmp_path_factory):
    return exports.age_and_city(tmp_path_factory.mktemp("age_and_city") / "1")


@pytest.fixture
def warnings(caplog):
    """Returns the warnings that the package has logged so far."""
    return lambda: [
        record.getMessage()
        for record in caplog.records
        if record.levelno == logging.WARNING and record.name.startswith("keyed_estimator")
    ]
