import shutil
import threading

import pytest
import tensorflow as tf
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from keyed_estimator import ModelError, UsageError
from tests.exports import keyed_doubler
from tests.serving.support import (
    http,
    in_background,
    model_config,
    predict_request,
    score,
    states,
    until,
)

DOUBLED, TRIPLED = [("a", 2.0)], [("a", 3.0)]
REGRESSION, REGRESS = {"signature_name": "regression"}, "tensorflow/serving/regress"


@pytest.fixture(scope="module")
def tripler(tmp_path_factory):
    return keyed_doubler(tmp_path_factory.mktemp("tripler") / "export", factor=3.0)


@pytest.fixture
def base(zoo, tmp_path):
    return shutil.copytree(zoo / "m", tmp_path / "base")


def ask(server, suffix):
    reply = http.post(
        f"{server.rest_url()}{suffix}:predict", json={"inputs": {"id": ["a"], "x": [1]}}
    )
    return reply.json()["outputs"]["y"][0] if reply.status_code == 200 else reply.status_code


def write_warmup(export, kind, request):
    (export / "assets.extra").mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(export / "assets.extra/tf_serving_warmup_requests")) as writer:
        writer.write(PredictionLog(**{kind: {"request": request}}).SerializeToString())


def test_a_new_version_is_picked_up_with_no_failed_request(serve, base, tripler):
    server = serve(base, file_system_poll_wait_seconds=0.01, enable_batching=True)
    changed, began = threading.Event(), threading.Barrier(3)

    def keep_asking(protocol):
        replies = [score(server, protocol, a=1)]
        began.wait()
        while not changed.is_set():
            replies.append(score(server, protocol, a=1))
        return [*replies, score(server, protocol, a=1)]

    clients = [in_background(keep_asking, protocol) for protocol in ("rest", "grpc")]
    try:
        began.wait()
        shutil.copytree(tripler, base / "staged").rename(base / "2")
        until(lambda: states(server) == {2: "AVAILABLE", 1: "END"})
    finally:
        changed.set()
    for replies in (client.result() for client in clients):
        old = replies.count(DOUBLED)
        assert 0 < old < len(replies)
        assert replies[old:] == [TRIPLED] * (len(replies) - old)
    assert ask(server, "/versions/1") == 404


def test_a_request_under_way_keeps_its_version_loaded(serve, gate, base, tripler):
    server = serve(base)
    gate.close()
    reply = in_background(score, server, a=1)
    until(lambda: gate.calls)
    shutil.copytree(tripler, base / "2")
    server.poll()
    assert states(server) == {2: "AVAILABLE", 1: "UNLOADING"}
    gate.open()
    assert reply.result() == DOUBLED
    assert states(server) == {2: "AVAILABLE", 1: "END"}


def test_a_broken_version_leaves_the_old_one_serving_until_it_is_whole(
    serve, base, tripler, caplog
):
    server = serve(base)
    (base / "2").mkdir()
    (base / "2/saved_model.pb").write_bytes((tripler / "saved_model.pb").read_bytes()[:100])
    server.poll()
    server.poll()
    assert (score(server, a=1), states(server)) == (DOUBLED, {2: "END", 1: "AVAILABLE"})
    [status] = http.get(f"{server.rest_url()}/versions/2").json()["model_version_status"]
    assert str(base / "2") in status["status"]["error_message"]
    assert caplog.text.count("failed to load") == 1
    shutil.copytree(tripler, base / "2", dirs_exist_ok=True)
    server.poll()
    assert score(server, a=1) == TRIPLED


def test_an_unchanged_broken_version_is_retried_only_so_often(serve, base, caplog):
    server = serve(base, max_num_load_retries=2, load_retry_interval_micros=0)
    (base / "2").mkdir()
    for _ in range(5):
        server.poll()
    assert caplog.text.count("failed to load") == 3


def test_deleting_the_newest_version_rolls_back(serve, base, tripler):
    shutil.copytree(tripler, base / "007")
    (base / "temp-8").mkdir()
    server = serve(base)
    assert (score(server, a=1), states(server)) == (TRIPLED, {7: "AVAILABLE"})
    shutil.rmtree(base / "007")
    server.poll()
    assert score(server, a=1) == DOUBLED


def test_a_base_path_that_vanishes_changes_nothing(serve, base):
    server = serve(base)
    shutil.rmtree(base)
    server.poll()
    assert score(server, a=1) == DOUBLED


def test_a_warm_up_request_that_fails_fails_the_load(serve, base, tripler):
    write_warmup(base / "1", "predict_log", predict_request("m", id=["w"], x=[1.0]))
    assert score(serve(base), a=1) == DOUBLED
    shutil.copytree(tripler, base / "2")
    write_warmup(base / "2", "predict_log", predict_request("m", id=["w"], x=[666.0]))
    with pytest.raises(ModelError, match=r"Version 2 .* warm-up request .*x is 666"):
        serve(base)
    assert score(serve(base, enable_model_warmup=False), a=1) == TRIPLED


@pytest.mark.parametrize(
    ("kind", "asked"),
    [
        ("classify_log", {"model_spec": {"signature_name": "classification"}}),
        ("regress_log", {"model_spec": REGRESSION}),
        ("multi_inference_log", {"tasks": [{"model_spec": REGRESSION, "method_name": REGRESS}]}),
    ],
)
def test_warm_up_requests_of_tf_examples_reach_the_graph(serve, zoo, tmp_path, kind, asked):
    base, example = shutil.copytree(zoo / "parser", tmp_path / "base"), tf.train.Example()
    example.features.feature["x"].float_list.value.append(666)
    write_warmup(base / "1", kind, {**asked, "input": {"example_list": {"examples": [example]}}})
    with pytest.raises(ModelError, match="x is 666"):
        serve(base)


@pytest.mark.parametrize(
    ("policy", "loaded"),
    [
        ("latest {}", [3]),
        ("latest { num_versions: 2 }", [3, 2]),
        ("all {}", [3, 2, 1]),
        ("specific { versions: 1 versions: 3 }", [3, 1]),
    ],
)
def test_version_policies(serve, base, tripler, tmp_path, policy, loaded):
    for version in "23":
        shutil.copytree(tripler, base / version)
    path = tmp_path / "models.config"
    path.write_text(model_config({"m": base}, f"model_version_policy {{ {policy} }}"))
    assert states(serve(model_config_file=path)) == dict.fromkeys(loaded, "AVAILABLE")


def test_the_config_file_is_read_again_and_a_broken_one_is_ignored(
    serve, base, tripler, tmp_path, caplog
):
    path = tmp_path / "models.config"

    def write(text):
        (tmp_path / "next").write_text(text)
        (tmp_path / "next").replace(path)

    def stable_at(version):
        label = f'version_labels {{ key: "stable" value: {version} }}'
        return model_config({"m": base}, f"model_version_policy {{ all {{}} }} {label}")

    shutil.copytree(tripler, base / "2")
    write(stable_at(1))
    server = serve(model_config_file=path, model_config_file_poll_wait_seconds=0.01)
    assert (ask(server, "/labels/stable"), ask(server, "")) == (2.0, 3.0)
    write(stable_at(9))
    until(lambda: "The label 'stable' of 'm' names version 9" in caplog.text)
    assert ask(server, "/labels/stable") == 2.0
    write(stable_at(2))
    until(lambda: ask(server, "/labels/stable") == 3.0)
    write(model_config({"renamed": base}))
    until(lambda: server.model_names == ["renamed"])


@pytest.mark.parametrize(
    ("place", "given", "version"),
    [("export", "export", 1), ("base/12", "base/12/", 12), ("run/export/best/170", "run", 170)],
)
def test_a_bare_export_and_a_trainers_folder_are_served(
    serve, tripler, tmp_path, place, given, version
):
    shutil.copytree(tripler, tmp_path / place)
    server = serve(f"{tmp_path}/{given}")
    assert (score(server, a=1), states(server)) == (TRIPLED, {version: "AVAILABLE"})


def test_a_folder_with_nothing_to_serve_is_refused(serve, tmp_path):
    with pytest.raises(UsageError, match="is not a SavedModel"):
        serve(tmp_path)
