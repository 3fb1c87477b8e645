"""The server answers on the release's routes, from the release's keyed exports."""

import base64

import httpx
import pytest

from keyed_estimator import Client
from tests import jobs
from tests.release.conftest import FIXTURES

VERSIONS = ["", "/versions/1", "/labels/stable"]


@pytest.mark.parametrize("version", VERSIONS)
def test_rest_routes(server, version):
    url = server.rest_url("tf2") + version
    with httpx.Client(trust_env=False) as http:
        by_row = http.post(f"{url}:predict", json={"instances": [{"id": "a", "x": 1}]})
        assert by_row.json() == {"predictions": [{"id": "a", "y": 2.0}]}
        by_column = http.post(f"{url}:predict", json={"inputs": {"id": ["a"], "x": [1]}})
        assert by_column.json() == {"outputs": {"id": ["a"], "y": [2.0]}}
        assert http.get(url).json()["model_version_status"][0]["state"] == "AVAILABLE"
        assert http.get(f"{url}/metadata").json()["model_spec"]["version"] == "1"
        for method in "classify", "regress":  # The route answers that the signature is Predict.
            refused = http.post(f"{url}:{method}", json={"examples": [{"x": 1.0}]})
            assert (refused.status_code, "signature" in refused.text.lower()) == (400, True)


def test_example_signature_and_metrics(server):
    url = server.rest_url("estimator")
    example = {"b64": base64.b64encode(jobs.example(id="a", x=1.0)).decode()}
    with httpx.Client(trust_env=False) as http:
        reply = http.post(f"{url}:predict", json={"instances": [example]})
        metrics = http.get(httpx.URL(url).copy_with(path="/monitoring/prometheus/metrics")).text
    assert reply.json() == {"predictions": [{"id": "a", "y": 2.0}]}
    for name in "requests_total", "request_seconds", "batch_rows", "queued_requests":
        assert f"keyed_estimator_{name}" in metrics


def test_grpc_methods(server):
    import grpc

    methods = ["Predict", "Classify", "Regress", "GetModelMetadata"]
    paths = [*(f"PredictionService/{name}" for name in methods), "ModelService/GetModelStatus"]
    with grpc.insecure_channel(f"127.0.0.1:{server.port}") as channel:
        for path in paths:  # An unknown method would answer UNIMPLEMENTED.
            with pytest.raises(grpc.RpcError) as raised:
                channel.unary_unary(f"/tensorflow.serving.{path}")(b"", timeout=30)
            assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize("model", ["estimator", "tf2"])
def test_client_and_query_find_the_stored_key(server, cli, model):
    features = FIXTURES / "models" / model
    with Client(server.grpc_url(model), features_from=features) as client:
        assert client.predict([{"id": "a", "x": 1.0}]) == [{"id": "a", "y": 2.0}]
    source = FIXTURES / "inputs" / "rows.csv"
    code, out, _ = cli(
        "query", server.rest_url(model), "--input", source, "--features-from", features
    )
    assert (code, out.splitlines()[1]) == (0, '{"id":"k1","y":2.0}')
