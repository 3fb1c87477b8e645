"""`inspect`, `add-key` and `serve` on `s3://` and `gs://`."""

from pathlib import Path

import pytest

from keyed_estimator import UsageError, add_keys, storage
from keyed_estimator.savedmodel.warmup import read_warmup
from keyed_estimator.serving.server import Server
from tests import stores
from tests.savedmodel.models import WORDS, X
from tests.savedmodel.test_warmup import predict_log, with_warmup
from tests.serving.support import http, states


def test_a_model_is_keyed_inspected_and_served_from_a_bucket(bucket, source, cli, tmp_path):
    model = with_warmup(source("v2_raw"), tmp_path, [predict_log(x=X, word=WORDS)])
    stores.upload(model, f"{bucket}/plain/1")
    code, out, _ = cli("add-key", f"{bucket}/plain", f"{bucket}/keyed", "--key", "id")
    assert (code, out.splitlines()[0]) == (0, f"Wrote {bucket}/keyed/1")
    assert (
        "id" in read_warmup(storage.local_copy(f"{bucket}/keyed/1"))[0].predict_log.request.inputs
    )
    code, out, _ = cli("inspect", f"{bucket}/keyed")
    assert (code, "keys: id" in out, "'apple', 'pear'" in out) == (0, True, True)

    options = {"port": None, "rest_api_port": 0, "file_system_poll_wait_seconds": 0}
    with Server(model_base_path=f"{bucket}/keyed", **options) as server:

        def predict(key):
            rows = [{key: "a", "x": [1, 2], "word": "pear"}]
            reply = http.post(f"{server.rest_url()}:predict", json={"instances": rows})
            [row] = reply.json()["predictions"]
            return row[key], row["index"]

        assert predict("id") == ("a", 1)
        first_copy = Path(storage.local_copy(f"{bucket}/keyed/1"))
        assert add_keys(model, f"{bucket}/keyed/2", "name") == f"{bucket}/keyed/2"
        server.poll()
        assert (predict("name"), states(server)) == (("a", 1), {2: "AVAILABLE", 1: "END"})
        assert not first_copy.exists()


def test_a_folder_in_use_and_the_source_are_refused(s3, doubler):
    stores.upload(doubler, f"{s3}/model")
    with pytest.raises(UsageError, match="already exists"):
        add_keys(doubler, f"{s3}/model/", "id")
    with pytest.raises(UsageError, match="within the source"):
        add_keys(f"{s3}/model", f"{s3}/model/keyed", "id")
    assert add_keys(f"{s3}/model", f"{s3}/model2", "id") == f"{s3}/model2"


def test_an_upload_that_fails_leaves_nothing(s3, source, monkeypatch):
    publish = storage.publish_folder

    def fail_at_the_end(folder, target, last):
        (folder / "saved_model.pb").unlink()
        publish(folder, target, last=last)
        raise storage.StorageError("The connection was lost.")

    monkeypatch.setattr(storage, "publish_folder", fail_at_the_end)
    with pytest.raises(storage.StorageError):
        add_keys(source("v2_raw"), f"{s3}/keyed", "id")
    assert not stores.objects(s3)
