"""Local worker processes: what happens when they, their model or their launcher die."""

import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import tensorflow as tf

from keyed_estimator import JobError, batch_predict
from keyed_estimator.batch.processes import ProcessGroup, WorkerProcess
from tests import exports, jobs


def test_two_workers_score_at_once_and_agree_with_one(doubler, tmp_path, monkeypatch):
    source = jobs.write_numbers(tmp_path / "in.csv", 3000)
    batch_predict(doubler, source, tmp_path / "one", keys="id", batch_size=2)
    together, call = threading.Barrier(3, timeout=60), WorkerProcess.call

    def call_together(self, doing, method, *args, **options):
        if method == "score":
            together.wait()
        return call(self, doing, method, *args, **options)

    monkeypatch.setattr(WorkerProcess, "call", call_together)
    children = psutil.Process().children()
    result = batch_predict(doubler, source, tmp_path / "three", keys="id", workers=3, batch_size=64)
    assert len(result.parts) == 3 and psutil.Process().children() == children
    assert jobs.predictions(tmp_path / "three") == jobs.predictions(tmp_path / "one")


@pytest.fixture(scope="module")
def hanging_job(tmp_path_factory):
    """A command whose model never returns."""

    def loop_forever(x):
        return {"y": tf.while_loop(lambda x: tf.reduce_all(x > 0), lambda x: [x * 1.0], [x])[0]}

    folder = tmp_path_factory.mktemp("hanging")
    model = exports.export_function(folder / "model", loop_forever, x=(tf.float32, [None]))
    (folder / "in.csv").write_text(jobs.R)
    return [*jobs.COMMAND, "predict", "--model", model, "--input", folder / "in.csv", "--key", "id"]


@pytest.mark.parametrize("victim", ["launcher", "worker"])
def test_a_hung_model_is_stopped_and_a_dead_worker_is_reported(hanging_job, tmp_path, victim):
    with subprocess.Popen([*hanging_job, "--output", tmp_path], stderr=subprocess.PIPE) as job:
        jobs.wait_until(
            lambda: (tmp_path / "_job/plan.json").exists() and [*tmp_path.rglob(".tmp-*")]
        )
        processes = psutil.Process(job.pid).children(recursive=True)
        job.terminate() if victim == "launcher" else processes[-1].send_signal(signal.SIGABRT)
        stderr = job.communicate(timeout=10)[1].decode()
    jobs.wait_until(lambda: not any(map(jobs.is_alive, processes)), seconds=10)
    assert job.returncode == (130 if victim == "launcher" else 1)
    assert victim == "launcher" or "signal 6 (SIGABRT) while it scored split 0 (in.csv)" in stderr


def test_a_workers_error_and_its_exit_status_reach_the_launcher():
    group = ProcessGroup(1, "argparse:ArgumentParser", ())  # Any class will do as a service.
    with pytest.raises(JobError, match="failed with TypeError"):
        group.workers[0].call("failed", "add_argument")
    with pytest.raises(JobError, match="exited with status 1 while it left"):
        group.workers[0].call("left", "exit")
    group.close()


def test_workers_end_with_their_parent_and_its_signal_is_reported():
    before = psutil.Process().children()
    group = ProcessGroup(1, "threading:Event", ())
    group.workers[0].call("started", "is_set")
    (parent,) = set(psutil.Process().children()) - set(before)
    parent.send_signal(signal.SIGILL)
    with pytest.raises(JobError, match="SIGILL"):
        group.workers[0].call("waited", "wait", 30)
    group.close()


POOLS = {
    "ours": """
from keyed_estimator.batch.processes import ProcessGroup
group = ProcessGroup(1, "threading:Event", ())
group.workers[0].call("started", "is_set")
print(flush=True)
group.workers[0].call("waited", "wait", 30)
""",
    "concurrent.futures": """
import concurrent.futures, multiprocessing, time
pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
pool.submit(time.sleep, 0).result()
task = pool.submit(time.sleep, 30)
print(flush=True)
task.result()
""",
}


@pytest.mark.parametrize("pool", POOLS)
def test_only_our_pool_ends_its_workers_when_the_launcher_is_killed(pool):
    """A worker that lived on would write parts into a folder that --resume has taken over."""
    with subprocess.Popen([sys.executable, "-c", POOLS[pool]], stdout=subprocess.PIPE) as launcher:
        launcher.stdout.readline()
        workers = psutil.Process(launcher.pid).children(recursive=True)
        launcher.kill()
    if pool == "ours":
        jobs.wait_until(lambda: not any(map(jobs.is_alive, workers)), seconds=20)
        return
    time.sleep(0.5)
    survivors = [*filter(jobs.is_alive, workers)]
    for worker in survivors:
        worker.kill()
    assert survivors == workers
