import json
import signal
import socket
import subprocess
import sys

import pytest

from keyed_estimator.cli.main import build_parser
from keyed_estimator.serving.protocol.address import Address
from tests.serving.support import PATIENCE, http


def test_sigterm_drains_and_the_log_is_json(zoo):
    command = [sys.executable, "-m", "keyed_estimator", "serve", "--model_base_path", zoo / "m"]
    command += ["--rest_api_port=auto", "--port=0", "--log-format=json"]
    body = b'{"instances": [{"id": "a", "x": 1}]}'
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            host, port = Address.parse(url).host.split(":")
            assert url == f"http://127.0.0.1:{port}/v1/models/default"
            http.post(f"{url}:predict", json={"instances": [{"id": "secret", "x": 666}]})
            with socket.create_connection((host, int(port))) as connection:
                connection.sendall(
                    b"POST /v1/models/default:predict HTTP/1.1\r\nHost: x\r\n"
                    b"Expect: 100-continue\r\nContent-Length: %d\r\n\r\n" % len(body)
                )
                reply = connection.makefile("rb")
                assert b"100 Continue" in reply.readline()
                process.send_signal(signal.SIGTERM)
                log = []
                while "Finishing" not in "".join(log[-1:]):
                    log.append(next(process.stderr))
                connection.sendall(body)
                assert reply.read().endswith(b'{"predictions":[{"id":"a","y":2.0}]}\n')
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()
    [failure] = [entry for entry in map(json.loads, log) if "status" in entry]
    labels = [failure[name] for name in ("model", "version", "signature", "status")]
    assert labels == ["default", 1, "serving_default", "INVALID_ARGUMENT"]
    assert "secret" not in "".join(log)


def test_flags_are_spelt_as_tensorflow_serving_spells_them():
    flags = "--enable_batching --enable_model_warmup=false --saved_model_tags=serve,gpu --port=0"
    args = build_parser().parse_args(["serve", *flags.split()])
    assert (args.enable_batching, args.enable_model_warmup) == (True, False)
    assert (args.saved_model_tags, args.port, args.rest_api_port) == (["serve", "gpu"], None, 8501)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "nothing to serve"),
        (["--model_base_path=absent"], "'absent' does not exist"),
        (["--model_base_path=m", "--port=any"], "neither a number nor 'auto'"),
        (["--model_base_path=m", "--enable_batching=maybe"], "neither true nor false"),
    ],
)
def test_a_mistake_is_exit_2(cli, flags, words):
    code, out, err = cli("serve", *flags)
    assert (code, out) == (2, "")
    assert words in err
