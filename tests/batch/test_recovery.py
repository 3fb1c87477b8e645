"""Crashes, --resume, --overwrite and verify."""

import errno
import json
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest

from keyed_estimator import batch_predict, verify
from keyed_estimator.batch import storage
from keyed_estimator.batch.folder import OutputFolder
from keyed_estimator.batch.worker import Worker
from tests import exports, jobs
from tests.jobs import OK, R


def leftovers(output):
    return list(output.rglob(".tmp-*"))


@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGKILL])
def test_killed_job_leaves_whole_parts_and_resumes(doubler, tmp_path, blow):
    source, out = jobs.write_numbers(tmp_path / "in.csv", 30_000), tmp_path / "out"
    flags = ["--key", "id", "--workers", "2", "--batch-size", "1", "--split-size", "8000"]
    command = [*jobs.COMMAND, "predict", "--model", doubler, "--input", source, "--output", out]
    with subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True) as job:
        jobs.wait_until(lambda: len(list(out.glob("_job/receipt-*"))) >= 3)
        processes = [psutil.Process(job.pid), *psutil.Process(job.pid).children()]
        assert len(processes) == 2
        assert [c for process in processes for c in process.net_connections()] == []
        job.send_signal(blow)
        stderr = job.stderr.read()
    child = processes[1]
    jobs.wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)

    assert "Traceback" not in stderr and not (out / "_manifest.json").exists()
    assert blow == signal.SIGKILL or (job.returncode, leftovers(out)) == (130, [])
    splits = json.loads((out / "_job/plan.json").read_text())["splits"]
    for part in out.glob("predictions-*"):
        records = splits[int(part.name.split("-")[1])]["records"]
        assert records in (None, len(part.read_text().splitlines()))

    result = batch_predict(doubler, source, out, keys="id", resume=True)
    assert 0 < result.rows_resumed < 30_000
    assert jobs.by_key(out) == jobs.doubled_numbers(30_000)
    assert leftovers(out) == []


def test_ctrl_c_wakes_a_waiting_thread_once_the_job_is_imported():
    script = """
import signal, threading
import keyed_estimator.batch.job, keyed_estimator.batch.verify
threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
threading.Event().wait()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert b"KeyboardInterrupt" in done.stderr


def test_full_disk_fails_the_job_and_it_resumes(predict, monkeypatch, tmp_path):
    write = storage.Checksummed.write

    def write_until_full(self, data):
        if b'"id":"b"' in bytes(data):
            write(self, data[:5])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(self, data)

    with monkeypatch.context() as patch:
        patch.setattr(storage.Checksummed, "write", write_until_full)
        failed = predict(R, "--split-size", 4)
    assert failed.code == 1 and "No space left" in failed.stderr
    assert "b" not in jobs.by_key(failed.out) and leftovers(failed.out) == []
    assert predict(None, "--resume").y == OK


def test_no_thread_writes_after_an_interrupt_that_the_caller_survives(
    doubler, tmp_path, monkeypatch
):
    score, scored = Worker.score, []

    def interrupted(self, split, advance):
        if scored:
            raise KeyboardInterrupt
        scored.append(split)
        return score(self, split, advance)

    monkeypatch.setattr(Worker, "score", interrupted)
    source, out = jobs.write_numbers(tmp_path / "in.csv", 5000), tmp_path / "out"
    children = psutil.Process().children()
    with pytest.raises(KeyboardInterrupt):
        batch_predict(doubler, source, out, keys="id", workers=2, split_size=500)
    assert psutil.Process().children() == children
    assert leftovers(out) == [] and len(list(out.glob("predictions-*"))) < 50


def test_two_workers_score_at_once_and_agree_with_one(doubler, tmp_path, monkeypatch):
    from keyed_estimator.batch.pool import WorkerPool

    source = jobs.write_numbers(tmp_path / "in.csv", 3000)
    batch_predict(doubler, source, tmp_path / "one", keys="id", batch_size=2)
    together, score = threading.Barrier(3, timeout=60), WorkerPool.score
    monkeypatch.setattr(WorkerPool, "score", lambda *args: (together.wait(), score(*args))[1])
    result = batch_predict(doubler, source, tmp_path / "three", keys="id", workers=3, batch_size=64)
    assert len(result.parts) == 3
    assert jobs.predictions(tmp_path / "three") == jobs.predictions(tmp_path / "one")


def test_resume_scores_only_what_is_missing_or_damaged(predict):
    out = predict(R, "--split-size", 4).out
    kept, damaged, lost = sorted(out.glob("predictions-*"))
    damaged.write_text('{"id":"b","y":5.0}\n')
    lost.unlink()
    before = kept.stat().st_ino
    assert predict(None, "--resume").y == OK
    assert kept.stat().st_ino == before


def test_resume_refuses_another_model_input_or_option(predict, tmp_path):
    predict(R)
    tripler = exports.export_function(tmp_path / "m", lambda x: {"y": x * 3}, x=("float32", [None]))
    refusals = {
        "the model": predict(None, "--resume", model=tripler),
        "--keep": predict(None, "--resume", "--keep", "x"),
        "in.csv": predict(R.replace("3", "4"), "--resume"),
    }
    assert {name: (r.code, name in r.stderr) for name, r in refusals.items()} == dict.fromkeys(
        refusals, (2, True)
    )
    assert jobs.by_key(tmp_path / "out") == OK


def test_folder_in_use_is_refused(predict, tmp_path):
    predict(R)
    assert "--overwrite" in predict(R).stderr
    with OutputFolder(str(tmp_path / "out")).locked():
        assert "Another job" in predict(R, "--overwrite").stderr


def test_overwrite_removes_only_what_a_job_wrote(predict, tmp_path):
    out = predict(R + "d,z\n", "--split-size", 4, "--output-format", "csv").out
    (out / "notes.txt").write_text("mine")
    assert predict("id,z\n", "--overwrite").code == 2
    assert len(jobs.predictions(out)) == 3
    result = predict(R, "--overwrite")
    assert (result.y, result.errors, (out / "notes.txt").read_text()) == (OK, [], "mine")


def test_input_in_the_output_folder_is_never_deleted(predict, tmp_path):
    assert predict(R, "--overwrite", name="out/in.csv").y == OK
    assert predict(None, "--overwrite", name="out").y == OK
    part = "out/predictions-00000-of-00001.jsonl"
    assert predict(None, "--overwrite", name=part).code == 2
    assert (tmp_path / "out/in.csv").read_text() == R and (tmp_path / part).exists()


def test_file_that_no_job_wrote_is_not_replaced(predict, tmp_path):
    mine = tmp_path / "out/predictions-00000-of-00001.jsonl"
    mine.parent.mkdir()
    mine.write_text("mine")
    assert predict(R, "--overwrite").code == 2
    assert mine.read_text() == "mine"


def test_verify_names_missing_extra_and_duplicate_keys(predict, cli):
    out = predict(R).out
    part = next(out.glob("predictions-*"))
    part.write_text('{"id":"a","y":2.0}\n' * 2 + '{"id":"c","y":6.0}\n{"id":"q","y":0}\n')
    code, stdout, _ = cli("verify", out, "--json")
    report = json.loads(stdout)
    assert (code, report["ok"], list(report["damaged"])) == (1, False, [part.name])
    assert report["missing"] == {"count": 1, "keys": [{"id": "b"}]}
    assert report["extra"] == {"count": 2, "keys": [{"id": "a"}, {"id": "q"}]}
    assert report["duplicates"] == {"count": 1, "keys": [{"id": "a"}]}


def test_verify_only_warns_of_a_key_that_the_input_repeats(predict, cli):
    result = predict(R + "a,9\n", "--split-size", 4)
    code, _, stderr = cli("verify", result.out)
    assert (len(result.rows), code) == (4, 0) and '{"id":"a"}' in stderr


@pytest.mark.parametrize("output_format", ["csv", "jsonl", "parquet", "tfrecord"])
def test_verify_finds_cut_lost_and_stray_parts(predict, output_format):
    out = predict(R, "--split-size", 4, "--output-format", output_format).out
    _, cut, lost = sorted(out.glob("predictions-*"))
    cut.write_bytes(cut.read_bytes()[:3])
    lost.rename(out / "predictions-stray")
    report = verify(out)
    assert set(report.damaged) == {cut.name, lost.name, "predictions-stray"}
    assert report.missing.keys == [{"id": "b"}, {"id": "c"}]


def test_verify_sees_a_changed_input_and_an_unfinished_job(predict, cli, tmp_path):
    out = predict(R).out
    (tmp_path / "in.csv").write_text(R.replace("b", "z"))
    assert verify(out).missing.keys == [{"id": "z"}]
    (out / "_manifest.json").unlink()
    assert [cli("verify", folder)[0] for folder in (out, tmp_path / "nowhere")] == [1, 2]
