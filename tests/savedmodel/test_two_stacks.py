"""Exports that TensorFlow 2.15 wrote, on this TensorFlow. See tests/make_estimator_exports.py."""

import json
import os
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

from keyed_estimator import Client, Predictor, add_keys, describe
from keyed_estimator.serving.server import Server
from tests.savedmodel import models
from tests.savedmodel.test_describe import send

EXPORTS = os.environ.get("KEYED_ESTIMATOR_EXPORTS", "")

pytestmark = pytest.mark.skipif(not EXPORTS, reason="KEYED_ESTIMATOR_EXPORTS is not set")


@pytest.fixture(scope="module")
def expected():
    return json.loads(Path(EXPORTS, "expected.json").read_text())


@pytest.fixture(scope="module", params=["keyed-raw", "keyed-example", "plain-raw", "plain-example"])
def model(request, tmp_path_factory):
    """A keyed export: by its head on 2.15, or by `add_keys` here."""
    path = Path(EXPORTS, request.param)
    if request.param.startswith("plain"):
        return add_keys(path, tmp_path_factory.mktemp(request.param), "id").parent
    return path


def check(predictions, expected):
    assert [row["id"] for row in predictions] == [row["id"] for row in expected["rows"]]
    scores = [row.get("scores", row.get("probabilities")) for row in predictions]
    assert_allclose(scores, expected["scores"], atol=1e-5)


def test_it_is_inspected(model):
    info = describe(model)
    assert (info.signatures["serving_default"].keys, info.warnings) == (("id",), ())
    (reply,) = send(model, info.requests["serving_default"])
    assert reply["predictions"][0]["id"] == "1"


@pytest.mark.parametrize("run", models.LOADERS)
def test_both_loaders_run_it(run, model, expected):
    info = describe(model)
    columns = {name: [row[name] for row in expected["rows"]] for name in ("id", "word", "x")}
    columns |= {name: models.text(*columns[name]) for name in ("id", "word")}
    got = run(info.export_dir, "predict", models.feeds_for(info.signatures["predict"], **columns))
    assert got["id"].tolist() == columns["id"].tolist()
    assert_allclose(got["probabilities"], expected["scores"], atol=1e-5)


def test_it_is_scored(model, expected):
    with Predictor(model) as predictor:
        check(predictor.predict(expected["rows"]), expected)


def test_it_is_served(model, expected):
    with (
        Server(model_base_path=model, port=None, rest_api_port=0) as server,
        Client(server.rest_url(), features_from=model) as client,
    ):
        check(client.predict(expected["rows"]), expected)


@pytest.mark.parametrize("name", ["plain-raw", "plain-example"])
def test_an_export_with_no_key_is_scored_as_it_is(name, expected):
    with Predictor(Path(EXPORTS, name), keys="id") as predictor:
        check(predictor.predict(expected["rows"]), expected)
