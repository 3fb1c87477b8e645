"""The job on a Dask cluster, on another file system, and against a server."""

import contextlib
import io
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from apache_beam.io.filesystem import FileMetadata
from apache_beam.io.localfilesystem import LocalFileSystem

from keyed_estimator import ServerError, batch_predict, verify
from keyed_estimator.batch.folder import OutputFolder
from keyed_estimator.batch.worker import Worker
from keyed_estimator.serving.server import Server
from tests import exports, jobs, stores
from tests.jobs import OK, R

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@pytest.fixture
def cluster(tmp_path):
    """A scheduler's address, and its two worker processes."""
    with contextlib.ExitStack() as stack:

        def start(*words):
            command = [sys.executable, "-m", "dask", *words, *LOOPBACK]
            process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
            stack.callback(process.kill)
            return process

        card = tmp_path / "scheduler.json"
        start("scheduler", "--port", "0", "--scheduler-file", card)
        jobs.wait_until(lambda: card.exists() and card.read_text().endswith("}"))
        address = json.loads(card.read_text())["address"]
        yield address, [start("worker", address, "--no-nanny", "--nthreads", "1") for _ in "ab"]


@pytest.mark.parametrize("server", ["moto", *stores.INTEGRATION_SERVERS])
def test_dask_job_on_an_object_store_survives_the_death_of_a_worker(
    server, request, doubler, cli, tmp_path
):
    bucket = stores.new_bucket(server, request)
    address, workers = request.getfixturevalue("cluster")  # Its workers inherit the endpoint.
    on_dask = ["--key", "id", "--", "--runner=DaskRunner", f"--dask_client_address={address}"]
    model = stores.upload(doubler, f"{bucket}/model/1")
    rows = "".join(f"k{i},{i + 1000},{'x' * 400}\n" for i in range(30_000))
    source = stores.put(f"{bucket}/in.csv", f"id,x,note\n{rows}last,z,\n")
    command = ["predict", "--model", model, "--batch-size", 10, "--split-size", 1 << 20]

    def kill_one_mid_job():
        jobs.wait_until(lambda: len(OutputFolder(f"{bucket}/out").finished_splits()) >= 2)
        workers[0].kill()
        return len(OutputFolder(f"{bucket}/out").finished_splits())

    with ThreadPoolExecutor() as pool:
        killed = pool.submit(kill_one_mid_job)
        code, _, stderr = cli(*command, "--input", source, "--output", f"{bucket}/out", *on_dask)
    assert code == 3, stderr
    assert stderr.count(f"Submitted to Dask at {address}") == 2  # To count records, and to score.
    out = stores.download(f"{bucket}/out", tmp_path / "out")
    assert killed.result() < len(jobs.manifest(out)["parts"])
    assert jobs.by_key(out) == jobs.doubled_numbers(30_000)
    assert [(e["record"], e["line"]) for e in jobs.errors(out)] == [(30_001, 30_002)]
    assert {path.name.split("-")[0] for path in out.glob("_job/*")} == {"plan.json", "receipt"}

    cut = stores.put(f"{bucket}/cut.json", '[{"id": "a", "x": 1}, {"id')
    code, _, stderr = cli(*command, "--input", cut, "--output", f"{bucket}/cut", *on_dask)
    assert code == 1 and "cut.json" in stderr and "Traceback" not in stderr


class Bucket(LocalFileSystem):
    """An object store in memory: it has no folders, and renames by copying."""

    objects = {}  # noqa: RUF012

    @classmethod
    def scheme(cls):
        return "bucket"

    def has_dirs(self):
        return False

    def mkdirs(self, path):
        pass

    def _url_dirname(self, url):
        return url.rpartition("/")[0]

    def _list(self, prefix):
        found = [(p, data) for p, data in list(self.objects.items()) if p.startswith(prefix)]
        return [FileMetadata(path, len(data), 1.0) for path, data in found]

    def metadata(self, path):
        return FileMetadata(path, len(self.objects[path]), 1.0)

    def exists(self, path):
        return path in self.objects

    def open(self, path, mime_type=None, compression_type=None):
        if path not in self.objects:
            raise OSError(f"no object {path}")
        return io.BytesIO(self.objects[path])

    def create(self, path, mime_type=None, compression_type=None):
        class Upload(io.BytesIO):
            def close(upload):
                if not upload.closed:
                    self.objects[path] = upload.getvalue()
                super().close()

        return Upload()

    def rename(self, sources, targets):
        for source, target in zip(sources, targets, strict=True):
            self.objects[target] = self.objects.pop(source)

    def delete(self, paths):
        for path in paths:
            del self.objects[path]


def test_model_input_and_output_go_through_beams_file_systems(doubler):
    for file in filter(lambda path: path.is_file(), doubler.rglob("*")):
        Bucket.objects[f"bucket://b/model/7/{file.relative_to(doubler)}"] = file.read_bytes()
    Bucket.objects["bucket://b/rows/in.csv"] = R.encode()
    for inputs, options in ("rows", {}), ("rows/*.csv", {"overwrite": True}):
        result = batch_predict(
            "bucket://b/model", f"bucket://b/{inputs}", "bucket://b/out", keys="id", split_size=4,
            **options,
        )  # fmt: skip
        rows = [json.loads(Bucket.objects[part]) for part in result.parts]
        assert {row["id"]: row["y"] for row in rows} == OK
    assert verify("bucket://b/out").ok
    assert not any(".tmp-" in path for path in Bucket.objects)


@pytest.fixture
def served(tmp_path):
    """Starts servers of one folder of versions, each on the ports of the first."""
    exports.keyed_doubler(tmp_path / "models" / "1")
    ports = {"port": 0, "rest_api_port": 0}
    with contextlib.ExitStack() as stack:

        def start():
            server = stack.enter_context(Server(model_base_path=tmp_path / "models", **ports))
            ports.update(port=server.port, rest_api_port=server.rest_api_port)
            return server

        yield start


def before_split(monkeypatch, index, action):
    score = Worker.score

    def scoring(self, job, split, progress):
        if split.index == index:
            action()
        return score(self, job, split, progress)

    monkeypatch.setattr(Worker, "score", scoring)


@pytest.mark.parametrize("protocol", ["rest_url", "grpc_url"])
def test_remote_job_outlasts_a_restart_with_no_false_bad_row(
    served, tmp_path, monkeypatch, protocol
):
    server, source = served(), jobs.write_numbers(tmp_path / "in.csv", 500)
    source.write_text(source.read_text() + "bad,666\n")
    with ThreadPoolExecutor() as pool:

        def restart():
            server.stop()
            pool.submit(lambda: (jobs.time.sleep(0.5), served()))

        before_split(monkeypatch, 2, restart)
        url = getattr(server, protocol)()
        batch_predict(url, source, tmp_path / "out", split_size=1000, max_errors=1)
    assert jobs.by_key(tmp_path / "out") == jobs.doubled_numbers(500)
    assert [(e["key"], e["code"]) for e in jobs.errors(tmp_path / "out")] == [
        ({"id": "bad"}, "model_error")
    ]


def test_remote_job_stops_when_its_version_goes_and_resumes_when_it_is_back(
    served, tmp_path, monkeypatch
):
    server, source, out = served(), jobs.write_numbers(tmp_path / "in.csv", 500), tmp_path / "out"

    def release_a_tripler():
        exports.keyed_doubler(tmp_path / "next", factor=3.0).rename(tmp_path / "models" / "2")
        server.poll()

    with monkeypatch.context() as patch, pytest.raises(ServerError, match="versions/1"):
        before_split(patch, 2, release_a_tripler)
        batch_predict(server.rest_url(), source, out, split_size=1000)
    assert jobs.errors(out) == [] and not (out / "_manifest.json").exists()

    (tmp_path / "models" / "2").rename(tmp_path / "withdrawn")
    server.poll()
    assert batch_predict(server.rest_url(), source, out, resume=True).rows_resumed > 0
    assert jobs.by_key(out) == jobs.doubled_numbers(500)


def test_query_prints_predictions_and_errors_apart(served, cli, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"id;x;n\na;1,5;p\nb;z;q\n")))
    code, stdout, stderr = cli("query", served().grpc_url(), "--input", "-", "--keep", "n")
    assert (code, stdout) == (3, '{"id":"a","n":"p","y":3.0}\n')
    assert json.loads(stderr.removeprefix("error: "))["key"] == {"id": "b"}
