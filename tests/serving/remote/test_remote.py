"""Outages, gateways and size limits. Rows are blamed only if they may be at fault."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest

from keyed_estimator import Client, GraphError, ServerError, UsageError
from keyed_estimator.savedmodel.signatures import read_signatures
from keyed_estimator.serving.remote import grpc_transport, rest_transport, retries
from keyed_estimator.serving.remote.model import RemoteModel
from keyed_estimator.serving.server import repository
from tests.exports import keyed_doubler
from tests.serving.gateways import grpc_gateway, rest_gateway, write_identity
from tests.serving.support import PATIENCE, in_background, states, until, url_of


def run(model, *xs, key=b"k"):
    feeds = {"id": np.array([key + b"%d" % x for x in xs], object), "x": np.float32(xs)}
    outputs = model.run(feeds, ["id", "y"])
    assert outputs["id"].tolist() == feeds["id"].tolist()
    return outputs["y"].tolist()


def url_at(port, protocol):
    return (
        f"http://127.0.0.1:{port}/v1/models/m"
        if protocol == "rest"
        else f"grpc://127.0.0.1:{port}/m"
    )


@pytest.fixture
def closed_port():
    """Bound, so that nothing else takes it, but not listening."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.mark.parametrize("model", ["m", "tokens", "total", "int_key"])
def test_a_served_signature_is_the_local_one(served, zoo, protocol, model):
    with RemoteModel(f"{served.urls[protocol]}/{model}") as remote:
        assert remote.signature == read_signatures(str(zoo / model / "1"))["serving_default"]
        suffix = "versions/1" if protocol == "rest" else "1"
        assert (remote.version, remote.pinned_url) == (
            1,
            f"{served.urls[protocol]}/{model}/{suffix}",
        )


@pytest.mark.parametrize(
    ("model", "signature", "expected"),
    [
        ("parser", None, "examples"),
        ("parser", "classification", "inputs"),
        ("echo", "string", None),
    ],
)
def test_an_input_of_tf_examples_is_recognised(served, protocol, model, signature, expected):
    with RemoteModel(f"{served.urls[protocol]}/{model}", signature=signature) as remote:
        assert (remote.signature.example_input, remote.signature.features) == (expected, None)


def test_a_dtype_that_rest_cannot_carry_is_refused_before_any_row(served):
    with pytest.raises(UsageError, match=r"float16, which REST cannot carry. Use gRPC"):
        RemoteModel(f"{served.urls['rest']}/echo", signature="float16")


def test_a_sparse_input_is_refused_before_any_row(served, protocol):
    with pytest.raises(UsageError, match=r"'s' of the signature 'sparse' .* is not dense"):
        RemoteModel(f"{served.urls[protocol]}/unusual", signature="sparse")


def test_a_server_that_is_down(closed_port, protocol):
    url = url_at(closed_port, protocol)
    with pytest.raises(ServerError, match=f"{url}: UNAVAILABLE: .* Check that the server is up"):
        Client(url, timeout=0.3).predict({"id": "a", "x": 1})


def test_a_server_that_never_answers(protocol):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = url_at(silent.getsockname()[1], protocol)
        with pytest.raises(ServerError, match=f"{url}: DEADLINE_EXCEEDED: No answer in 0"):
            Client(url, timeout=0.2).predict({"id": "a", "x": 1})


def test_a_call_that_times_out_is_not_blamed_on_its_rows(serve, gate, protocol):
    with RemoteModel(url_of(serve(), protocol), timeout=1) as model:
        gate.close()
        with pytest.raises(ServerError, match="DEADLINE_EXCEEDED"):
            run(model, 1)


@pytest.mark.parametrize(("attempt_seconds", "seconds"), [(0, 3), (None, 30), (29, 30)])
def test_by_default_retries_end_within_the_timeout(monkeypatch, attempt_seconds, seconds):
    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now += max(seconds, 1e-6)

    def attempt(timeout):
        clock.sleep(timeout if attempt_seconds is None else min(attempt_seconds, timeout))
        raise ServerError("down", "UNAVAILABLE")

    monkeypatch.setattr(retries, "time", clock := Clock())
    with pytest.raises(ServerError):
        retries.Retries().call(attempt, lambda *_: True)
    assert seconds - 2.1 < clock.now < seconds + 0.001


def test_stop_ends_the_retries(closed_port, protocol):
    answers = iter([False, False, True])
    with pytest.raises(ServerError, match="UNAVAILABLE"):
        RemoteModel(url_at(closed_port, protocol), retry_for=1e5, stop=lambda: next(answers))
    assert list(answers) == []


def test_a_call_outlives_a_restart(serve, protocol):
    server, retrying = serve(), threading.Event()
    with RemoteModel(url_of(server, protocol), retry_for=PATIENCE, stop=retrying.set) as model:
        server.stop()
        reply = in_background(run, model.pinned(), 1, 2)
        assert retrying.wait(PATIENCE)
        serve(port=server.port, rest_api_port=server.rest_api_port)
        assert reply.result() == [2.0, 4.0]


def test_a_version_that_is_loading_is_waited_for_and_an_unloaded_one_is_not(
    serve, zoo, tmp_path, protocol, monkeypatch
):
    base = shutil.copytree(zoo / "m", tmp_path / "base")
    server, load, retrying = serve(base), repository.load, threading.Event()
    monkeypatch.setattr(repository, "load", lambda *args: retrying.wait(PATIENCE) and load(*args))
    options = {"retry_for": PATIENCE, "stop": retrying.set}
    with RemoteModel(url_of(server, protocol), **options) as first:
        keyed_doubler(base / "2", factor=3.0)
        polled = in_background(server.poll)
        until(lambda: states(server).get(2) == "LOADING")
        with RemoteModel(first.pinned_url[:-1] + "2", **options) as second:
            assert run(second, 1) == [3.0]
        polled.result()
        retrying.clear()
        with pytest.raises(ServerError, match=r"NOT_FOUND.* no version 1 loaded"):
            run(first.pinned(), 1)
        assert not retrying.is_set()
        assert run(first, 1) == [3.0]


@pytest.mark.parametrize("code", [408, 429, 502, 503, 504])
def test_a_transient_failure_is_retried(embedded, code):
    answers = iter([None, (code, b"<html>busy</html>"), None])
    with rest_gateway(embedded, lambda _: next(answers)) as url, RemoteModel(url) as model:
        assert run(model, 1) == [2.0]


@pytest.mark.parametrize(
    ("code", "body", "status", "words"),
    [
        (400, b"<html>Bad   Request</html>", "INVALID_ARGUMENT", "HTTP 400: <html>Bad Request"),
        (400, b'{"error": {"code": 400}}', "INVALID_ARGUMENT", "HTTP 400"),
        (400, b'{"error": "Serving signature name: x not found"}', "INVALID_ARGUMENT", "signature"),
        (401, b'{"error": "expired"}', "UNAUTHENTICATED", "expired"),
        (403, b"", "PERMISSION_DENIED", "HTTP 403"),
        (500, b'{"error": "oops"}', "INTERNAL", "oops"),
        (302, b"", "UNKNOWN", "HTTP 302"),
        (200, b"<html>Sign in</html>", "UNKNOWN", "not TensorFlow Serving's"),
        (200, b'{"outputs": {"y": [2.0]}}', "UNKNOWN", "lacks 'id'"),
        (200, b'{"outputs": {"y": ["2"], "id": ["k1"]}}', "UNKNOWN", "not of expected type"),
    ],
)
def test_any_other_failure_is_the_servers_and_is_not_retried(embedded, code, body, status, words):
    answers = iter([None, (code, body), None])
    with rest_gateway(embedded, lambda _: next(answers)) as url, RemoteModel(url) as model:
        with pytest.raises(ServerError, match=words) as raised:
            run(model, 1)
        assert (raised.value.status, raised.value.url) == (status, url)


def test_a_call_is_cut_to_fit_the_clients_limit(serve, gate, protocol, monkeypatch):
    for module in rest_transport, grpc_transport:
        monkeypatch.setattr(module, "MAX_REQUEST_BYTES", 3000)
    with RemoteModel(url_of(serve(), protocol)) as model:
        assert run(model, 1, 2, 3, 4, 5, key=b"k" * 1000) == [2.0, 4.0, 6.0, 8.0, 10.0]
    assert gate.calls == [[1, 2], [3], [4, 5]]


def test_a_call_is_cut_to_fit_the_servers_limit(serve, protocol):
    with RemoteModel(url_of(serve(max_request_bytes=3000), protocol)) as model:
        assert run(model, 1, 2, 3, 4, 5, key=b"k" * 1000) == [2.0, 4.0, 6.0, 8.0, 10.0]
        with pytest.raises(GraphError, match="One row is too large"):
            run(model, 1, key=b"k" * 3000)


def test_the_client_learns_tensorflow_servings_max_batch_size(embedded):
    sizes = []

    def intercept(request):
        sizes.append(len(json.loads(request.body)["inputs"]["x"]) if request.body else 0)
        message = f"Task size {sizes[-1]} is larger than maximum input batch size 100"
        return (400, json.dumps({"error": message}).encode()) if sizes[-1] > 100 else None

    with rest_gateway(embedded, intercept) as url, RemoteModel(url) as model:
        for _ in range(2):
            assert run(model, *range(200)) == list(range(0, 400, 2))
    assert sizes == [0, 200, 100, 100, 100, 100]


def test_tls_and_headers(embedded, protocol, tmp_path):
    identity, token = write_identity(tmp_path / "identity.pem"), "Bearer t0ken"

    def intercept(request):
        return None if request.headers["Authorization"] == token else (401, b"who are you?")

    with contextlib.ExitStack() as stack:
        url = stack.enter_context(
            rest_gateway(embedded, intercept, identity)
            if protocol == "rest"
            else grpc_gateway(embedded, token, identity)
        )
        tls, headers = {"ca_file": identity, "cert_file": identity}, {"Authorization": token}
        assert run(stack.enter_context(RemoteModel(url, headers=headers, **tls)), 1) == [2.0]
        with pytest.raises(ServerError, match=r"UNAUTHENTICATED.*who are you"):
            RemoteModel(url, **tls)
        with pytest.raises(ServerError, match=r"TLS failed.*ca_file"):
            RemoteModel(url, headers=headers, cert_file=identity)


@pytest.mark.parametrize(
    ("scheme", "options", "words"),
    [
        ("http", {"timeout": 0}, "timeout must be"),
        ("http", {"retry_for": -1}, "retry_for must be"),
        ("http", {"headers": {"Token": "secret\n"}}, "'Token' must be printable"),
        ("http", {"headers": {"Token: secret": ""}}, "header's name"),
        ("http", {"ca_file": __file__}, "Use https://"),
        ("https", {"ca_file": "absent.pem"}, "'absent.pem' does not exist"),
        ("https", {"ca_file": __file__}, "must be PEM"),
        ("https", {"key_file": __file__}, "Give cert_file too"),
    ],
)
def test_a_wrong_option_is_refused(closed_port, scheme, options, words):
    with pytest.raises(UsageError, match=words) as raised:
        RemoteModel(f"{scheme}://127.0.0.1:{closed_port}/v1/models/m", **options)
    assert "secret" not in str(raised.value)


def test_rest_needs_no_tensorflow(embedded):
    script = (
        "import sys; from keyed_estimator.serving.remote.model import RemoteModel;"
        "print(RemoteModel(sys.argv[1]).signature.keys, 'tensorflow' in sys.modules)"
    )
    command = [sys.executable, "-c", script, embedded.rest_url("m")]
    assert subprocess.check_output(command, text=True) == "('id',) False\n"
