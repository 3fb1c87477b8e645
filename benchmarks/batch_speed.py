"""Runs this project, Beam's RunInference, tfx-bsl and the bare model side by side. Needs Linux.

Every job is a new process, pinned to one core unless it has two workers. Start-up is excluded from
a rate by taking off the CPU time of the same job on 1,000 rows. Prints two tables in Markdown.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
FEW = 1000

RAW, KEYED, BAD = "CSV, raw signature", "CSV, keyed raw signature", "CSV, 1% bad rows"
RECORDS, ENCODED = "TFRecord, tf.Example signature", "CSV, tf.Example signature"
TWO, BARE = "CSV, raw signature, two workers", "Bare model call"
BEAM, TFX = "Beam's RunInference, CSV", "tfx-bsl's RunInference, TFRecord"


class Contender(NamedTuple):
    """A way to do the job. Its rate is measured on `times` the usual rows, to rise above noise."""

    model: str
    file: str
    times: int
    script: str | None = None
    workers: int = 1


CONTENDERS = {
    BARE: Contender("raw", "good-{}.csv", 1, "with_bare_model.py"),
    RAW: Contender("raw", "good-{}.csv", 10),
    KEYED: Contender("raw-keyed", "good-{}.csv", 10),
    BAD: Contender("raw", "bad-{}.csv", 10),
    TWO: Contender("raw", "good-{}.csv", 10, workers=2),
    RECORDS: Contender("example", "good-{}.tfrecord", 5),
    ENCODED: Contender("example", "good-{}.csv", 5),
    BEAM: Contender("raw", "good-{}.csv", 1, "with_run_inference.py"),
    TFX: Contender("example", "good-{}.tfrecord", 1, "with_tfx_bsl.py"),
}


class Cost(NamedTuple):
    wall: float
    cpu: float
    megabytes: float


def measure(command: list, cores: int = 1) -> Cost:
    """Runs a command. Its CPU time is of all its processes, and its memory of the largest."""
    allowed = sorted(os.sched_getaffinity(0))[-cores:]
    began = time.perf_counter()
    with subprocess.Popen(
        command,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: os.sched_setaffinity(0, allowed),
    ) as process:
        stderr = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed:\n{stderr.decode()}")
    wall = time.perf_counter() - began
    return Cost(wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def run_job(name: str, rows: int, args: argparse.Namespace) -> Cost:
    contender, out = CONTENDERS[name], output_of(name, rows, args)
    model, source = args.dir / "models" / contender.model, args.dir / contender.file.format(rows)
    shutil.rmtree(out, ignore_errors=True)
    out.parent.mkdir(exist_ok=True)
    if contender.script:
        python = args.tfx_python if name == TFX else sys.executable
        cost = measure([python, HERE / contender.script, model, source, out])
        return cost._replace(cpu=float((out / "cpu_seconds").read_text())) if name == BARE else cost
    flags = f"--key id --signature predict --select probabilities --workers {contender.workers}"
    command = [sys.executable, "-m", "keyed_estimator", "predict", *flags.split()]
    command += ["--max-errors", "2%" if name == BAD else "0"]
    return measure(
        [*command, "--model", model, "--input", source, "--output", out], contender.workers
    )


def output_of(name: str, rows: int, args: argparse.Namespace) -> Path:
    return args.dir / "out" / f"{list(CONTENDERS).index(name)}-{rows}"


def check_agreement(args: argparse.Namespace) -> float:
    """The largest difference between any contender's probabilities and the bare model's."""
    import polars as pl  # Only now: a child's peak memory starts from this process's own.

    def answers(name: str) -> pl.DataFrame:
        return pl.read_ndjson(f"{output_of(name, args.rows, args)}/predictions*").sort("id")

    truth, worst = answers(BARE), 0.0
    for name in CONTENDERS:
        found = answers(name)
        joined = truth.join(found, on="id", validate="1:1")
        expected = args.rows - args.rows // 100 * (name == BAD)
        if not len(found) == len(joined) == expected:
            sys.exit(
                f"{name} gave {len(found)} rows, {len(joined)} with known keys, of {expected}."
            )
        gaps = joined["probabilities"].explode() - joined["probabilities_right"].explode()
        worst = max(worst, gaps.abs().max())
    if worst > 1e-5:
        sys.exit(f"The answers differ by {worst}.")
    return worst


def spread(values: list[float], form: str) -> str:
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:{form}} ({low:{form}}–{high:{form}})"  # noqa: RUF001


def report(costs: dict, helps: list[float], rows: int) -> dict[str, list[float]]:
    """Prints the tables, and returns each contender's rates."""

    def column(name: str, count: int, field: str) -> list[float]:
        return [getattr(cost, field) for cost in costs[name, count]]

    rates = {BARE: [rows / cpu for cpu in column(BARE, rows, "cpu")]}
    print(
        f"| Work | Rows per CPU second | Wall s, {rows:,} rows | Peak MB |\n" + "| --- " * 4 + "|"
    )
    print(f"| {BARE} | {spread(rates[BARE], ',.0f')} | | |")
    for name in list(CONTENDERS)[1:]:
        many = rows * CONTENDERS[name].times
        start_up = statistics.median(column(name, FEW, "cpu"))
        rates[name] = [(many - FEW) / (cpu - start_up) for cpu in column(name, many, "cpu")]
        wall, memory = column(name, rows, "wall"), column(name, rows, "megabytes")
        cells = name, spread(rates[name], ",.0f"), spread(wall, ".1f"), spread(memory, ".0f")
        print("|", " | ".join(cells), "|")

    def rate(name: str) -> float:
        return statistics.median(rates[name])

    def median(name: str, count: int, field: str = "wall") -> float:
        return statistics.median(column(name, count, field))

    def scoring(name: str) -> float:
        return median(name, 10 * rows) - median(name, FEW)

    most = median(RAW, 10 * rows, "megabytes")
    targets = [
        (f"{RAW}, against RunInference", rate(RAW) / rate(BEAM), ">=", 15),
        (f"{RAW}, against the bare call", rate(RAW) / rate(BARE), ">=", 0.5),
        (f"{RECORDS}, against tfx-bsl", rate(RECORDS) / rate(TFX), ">=", 10),
        (f"{ENCODED}, against our TFRecord rate", rate(ENCODED) / rate(RECORDS), ">=", 0.5),
        ("1% bad rows, against the clean rate", rate(BAD) / rate(RAW), ">=", 0.5),
        ("Ten times the rows: wall time", median(RAW, 10 * rows) / median(RAW, rows), "<=", 11),
        ("Ten times the rows: peak memory", most / median(RAW, rows, "megabytes"), "<=", 1.25),
        ("Ten times the rows: peak GB a worker", most / 1024, "<=", 1),
        ("Two workers against one, start-up excluded", scoring(RAW) / scoring(TWO), ">=", 1.5),
        (
            "Two workers against one, whole job",
            median(RAW, 10 * rows) / median(TWO, 10 * rows),
            ">=",
            1.5,
        ),
        (
            "1,000 rows: wall time against RunInference",
            median(RAW, FEW) / median(BEAM, FEW),
            "<=",
            1,
        ),
        ("Keyed raw signature, against the unkeyed", rate(KEYED) / rate(RAW), ">=", 0.9),
        ("`--help`, seconds", statistics.median(helps), "<=", 0.3),
    ]
    print("\n| Measure | Found | Target | |\n" + "| --- " * 4 + "|")
    for title, found, relation, target in targets:
        met = found >= target if relation == ">=" else found <= target
        print(f"| {title} | {found:.2f} | {relation} {target} | {'met' if met else '**missed**'} |")
    return rates


def plot(rates: dict[str, list[float]], path: Path) -> None:
    from matplotlib.figure import Figure

    names = [TFX, BEAM, ENCODED, RECORDS, BAD, RAW, BARE]
    medians = [statistics.median(rates[name]) for name in names]
    figure = Figure((8, 3.2), layout="constrained")
    axes = figure.subplots()
    colours = ["#9aa0a6" if CONTENDERS[name].script else "#1a73e8" for name in names]
    axes.bar_label(axes.barh(names, medians, color=colours), fmt="{:,.0f}", padding=3)
    axes.set(title="Rows per CPU second (keyed-estimator in blue)", xticks=[])
    axes.margins(x=0.13)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tfx-python", required=True, help="the Python that has tfx-bsl")
    parser.add_argument("--dir", type=Path, default=Path("build/benchmark"))
    parser.add_argument("--rows", type=int, default=400_000)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    jobs = [
        (name, rows)
        for name, contender in CONTENDERS.items()
        for rows in sorted({args.rows, args.rows * contender.times, FEW})
        if (name, rows) != (BARE, FEW)
    ]
    args.dir.mkdir(parents=True, exist_ok=True)
    files = {CONTENDERS[name].file.format(rows) for name, rows in jobs}
    measure([sys.executable, HERE / "workload.py", args.dir, *files], cores=2)
    costs, helps = defaultdict(list), []
    for repeat in range(1, args.repeats + 1):  # In turns, so that a slow spell falls on all alike.
        helps.append(measure([sys.executable, "-m", "keyed_estimator", "--help"]).wall)
        for name, rows in jobs:
            costs[name, rows].append(cost := run_job(name, rows, args))
            print(
                f"{repeat}/{args.repeats} {name}, {rows:,} rows: {cost.wall:.1f} s", file=sys.stderr
            )
    raw = [{"work": n, "rows": r, **c._asdict()} for (n, r), runs in costs.items() for c in runs]
    (args.dir / "runs.json").write_text(json.dumps(raw, indent=1))
    worst = check_agreement(args)
    plot(report(costs, helps, args.rows), args.dir / "performance.png")
    print(f"\nAll answers agree to {worst:.1e}.")


if __name__ == "__main__":
    main()
