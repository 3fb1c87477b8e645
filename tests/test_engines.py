"""The Spark, Ray and PostgreSQL programs in pipelines/, each on the real engine."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

from tests import exports
from tests.savedmodel.models import export_v1, v1

pytestmark = pytest.mark.integration

PIPELINES = Path(__file__).parent.parent / "pipelines"
FILES, ROWS = 8, 2000
# The graph refuses 666, and row 7 has no value.
XS = [None if n == 7 else float(n) for n in range(ROWS)]
ERRORS = {666: "model_error", 7: "missing_value"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Has outputs of several types. `load` is a number that is drawn anew each time it loads."""

    def build():
        x, table = v1.placeholder(tf.float32, [None]), tf.lookup.experimental.MutableHashTable
        loads = table(tf.int64, tf.int64, 0, checkpoint=False)
        draw = loads.insert(tf.zeros([], tf.int64), tf.random.uniform([], 1, 2**62, tf.int64))
        v1.add_to_collection(v1.GraphKeys.TABLE_INITIALIZERS, draw)
        y = exports.times(x)
        outputs = {
            "y": y,
            "scores": tf.stack([y, -y], axis=1),
            "label": tf.strings.as_string(tf.cast(y, tf.int64)),
            "load": loads.lookup(tf.zeros_like(x, tf.int64)),
        }
        return {"serving_default": v1.saved_model.predict_signature_def({"x": x}, outputs)}

    return export_v1(tmp_path_factory.mktemp("model") / "1", build)


def check(rows, most_loads):
    """Checks that each row came out once, with its own outputs or its error code."""
    assert sorted(row["id"] for row in rows) == list(range(ROWS))
    for row in rows:
        n = row["id"]
        scored = (None, 2 * n, [2 * n, -2 * n], str(2 * n))
        expected = (ERRORS[n], None, None, None) if n in ERRORS else scored
        assert (row["error_code"], row["y"], row["scores"], row["label"]) == expected
    assert 1 <= len({row["load"] for row in rows} - {None, 0}) <= most_loads


def run_on_loopback(program, *flags):
    """Runs a program in a network namespace that has nothing but loopback."""
    unshare = ["unshare", "--net", "--uts", *(["--map-root-user"] if os.getuid() else [])]
    script = 'ip link set lo up && hostname localhost && exec "$@"'
    command = [*unshare, "sh", "-c", script, "sh", sys.executable, PIPELINES / program, *flags]
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            assert process.wait(300) == 0
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise


@pytest.mark.parametrize(
    ("program", "flags"), [("spark_predict.py", []), ("ray_predict.py", ["--cpus=2"])]
)
def test_an_engine_scores_every_row_and_loads_once_a_process(program, flags, model, tmp_path):
    (source := tmp_path / "in").mkdir()
    table = pa.table({"id": range(ROWS), "x": XS, "note": ["unused"] * ROWS})
    for n, batch in enumerate(table.to_batches(ROWS // FILES)):
        pq.write_table(pa.table(batch), source / f"{n}.parquet")
    paths = [f"--model={model}", f"--input={source}", f"--output={tmp_path / 'out'}"]
    run_on_loopback(program, *paths, "--key=id", *flags)
    rows = pq.read_table(tmp_path / "out").to_pylist()
    check([row | {"error_code": row["error"] and row["error"]["code"]} for row in rows], 2)


@pytest.fixture(scope="module")
def postgres():
    """Yields the URI of a new server that listens only on a Unix socket."""
    assert shutil.which("pg_ctl"), "PostgreSQL is not on PATH. Run `make test-integration`."
    # PostgreSQL refuses to run as root, and another user cannot enter pytest's folders.
    user = {"user": "nobody", "group": 65534, "extra_groups": []} if os.getuid() == 0 else {}
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, "nobody")

        def run(*command):
            subprocess.run([*command, "-D", f"{folder}/data"], check=True, cwd=folder, **user)

        run("initdb", "--username=tests", "--auth=trust", "--encoding=UTF8", "--no-sync")
        run("pg_ctl", "start", "-l", "log", "-o", f"-F -c listen_addresses= -k {folder}")
        try:
            yield f"postgresql://tests@/postgres?host={folder}"
        finally:
            run("pg_ctl", "stop", "--mode=immediate")


def sql(uri, query):
    from adbc_driver_postgresql import dbapi

    with dbapi.connect(uri) as connection, connection.cursor() as cursor:
        return cursor.execute(query).fetch_arrow_table().to_pylist()


@pytest.mark.parametrize("type_", ["real", "numeric"])
def test_postgres_gets_a_table_with_every_row(postgres, model, type_, capsys):
    from pipelines import postgres_predict

    query = f"SELECT n AS id, nullif(n, 7)::{type_} AS x FROM generate_series(0, {ROWS - 1}) n"
    flags = ["--uri", postgres, "--query", query, "--table", f"scored_{type_}"]
    postgres_predict.main([f"--model={model}", "--key=id", *flags])
    assert capsys.readouterr().out == f"Wrote 2,000 rows to scored_{type_}.\n"
    check(sql(postgres, f"SELECT * FROM scored_{type_}"), 1)


def test_postgres_is_streamed_and_a_failure_leaves_no_table(postgres, doubler, monkeypatch):
    from keyed_estimator import Predictor
    from pipelines import postgres_predict

    flatten, sizes = postgres_predict.flatten, []
    monkeypatch.setattr(postgres_predict, "flatten", lambda b: sizes.append(len(b)) or flatten(b))
    # 100 MB of rows, of which the last one fails in the database.
    query = (
        "SELECT n AS id, 1.0::real / (100000 - n) AS x, repeat('.', 1000) AS note "
        "FROM generate_series(1, 100000) n"
    )
    with pytest.raises(Exception, match="division by zero"):
        postgres_predict.score(postgres, query, "partial", Predictor(doubler, keys="id"))
    assert sum(sizes) > 50_000
    assert max(sizes) < 20_000
    assert sql(postgres, "SELECT 1 FROM pg_tables WHERE tablename = 'partial'") == []
