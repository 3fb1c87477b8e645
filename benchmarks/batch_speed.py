"""Runs this project, its peers and the bare model side by side. Needs Linux.

Every job is a new process, pinned to one core unless it has two workers. A rate excludes start-up:
the CPU time of the same job on 1,000 rows is taken off. Prints the results as Markdown.
"""

import argparse
import json
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import report
from cases import CONTENDERS, FEW_ROWS, WORKLOADS, Job
from measure import ISOLATED, Cost, measure

HERE = Path(__file__).resolve().parent


def plan_jobs(args: argparse.Namespace) -> Iterator[Job]:
    """Yields the jobs of one turn. The bare call comes first, since it gives the answers."""

    def scaled(rows: int) -> int:
        return max(int(rows * args.scale), min(rows, 2 * FEW_ROWS))

    for name in args.workloads:
        workload = WORKLOADS[name]
        yield Job(name, "bare", scaled(workload.bare[2]))
        rows = dict(workload.rows)
        if args.baseline and "ours" in rows:
            rows["baseline"] = rows["ours"]
        for contender, count in rows.items():
            if contender in args.contenders and python_of(contender, args):
                if not workload.whole_job:
                    yield Job(name, contender, FEW_ROWS)
                if (name, contender) == ("csv", "ours"):  # This one shows whether memory is flat.
                    yield Job(name, contender, scaled(count // 10))
                yield Job(name, contender, scaled(count))


def python_of(contender: str, args: argparse.Namespace) -> str | None:
    pythons = {"own": sys.executable, "peers": args.peers_python, "tfx": args.tfx_python}
    return pythons[CONTENDERS[contender].python]


def model_and_file(job: Job) -> tuple[str, str]:
    workload = WORKLOADS[job.workload]
    model, file, *_ = workload.bare if job.contender == "bare" else (workload.model, workload.file)
    return model, file.format(job.rows)


def output_of(job: Job, args: argparse.Namespace) -> Path:
    return (
        args.dir / "out" / (f"bare-{model_and_file(job)[0]}" if job.contender == "bare" else "job")
    )


def run_job(job: Job, args: argparse.Namespace) -> Cost:
    workload, contender = WORKLOADS[job.workload], CONTENDERS[job.contender]
    model_name, file = model_and_file(job)
    model, source, out = args.dir / "models" / model_name, args.dir / file, output_of(job, args)
    shutil.rmtree(out, ignore_errors=True)
    out.parent.mkdir(exist_ok=True)
    command = [python_of(job.contender, args)]
    if contender.script:
        command += [HERE / "contenders" / contender.script, model, source, out]
        command.append(str(workload.batch_size))
    else:
        flags = (
            "-m keyed_estimator predict --key id --signature predict --select probabilities "
            f"--output-format {workload.output_format} --workers {contender.workers} "
            f"--max-errors {'2%' if job.workload == 'bad' else 0} {contender.flags}"
        )
        command += [*flags.split(), "--model", model, "--input", source, "--output", out]
    if contender.python == "peers":
        command, path = [*ISOLATED, *command], HERE / "contenders"
    else:
        path = args.baseline if job.contender == "baseline" else HERE.parent
    cost = measure(command, {"PYTHONPATH": str(path)}, args.dir, contender.workers)
    if job.contender == "bare":
        return cost._replace(cpu=float((out / "_cpu_seconds").read_text()))
    return cost


def check_answers(job: Job, args: argparse.Namespace) -> None:
    """Runs in a process of its own, since a child's peak memory starts from this process's."""
    right = output_of(job._replace(contender="bare"), args)
    expected = job.rows - (job.rows // 100 if job.workload == "bad" else 0)
    arguments = [right, output_of(job, args), str(job.rows), str(expected)]
    measure([sys.executable, HERE / "check_answers.py", *arguments], {}, args.dir, cores=2)


def run_turns(args: argparse.Namespace) -> dict[Job, list[Cost]]:
    """Runs every job in each turn, so that a slow spell of the machine falls on all alike."""
    jobs = list(dict.fromkeys(plan_jobs(args)))
    needed = dict.fromkeys(name for job in jobs for name in model_and_file(job))
    command = [sys.executable, HERE / "workload.py", args.dir, *needed]
    measure(command, {"PYTHONPATH": str(HERE.parent)}, args.dir, cores=2)
    # A first run fills the caches of files and bytecode, and would overstate the start-up.
    for job in {job.contender: job for job in jobs if job.rows == FEW_ROWS}.values():
        if job.contender in ("ours", "baseline", "daft", "tfx-bsl"):
            run_job(job, args)
    costs: dict[Job, list[Cost]] = defaultdict(list)
    for turn in range(args.turns):
        bare_costs: dict[tuple[str, str], Cost] = {}
        for job in jobs:
            if turn >= (CONTENDERS[job.contender].turns or args.turns):
                continue
            if job.contender == "bare":  # Workloads with the same model share this run.
                cost = bare_costs.get(model_and_file(job)) or run_job(job, args)
                bare_costs[model_and_file(job)] = cost
            else:
                cost = run_job(job, args)
                if turn == 0 and job.rows > FEW_ROWS:
                    check_answers(job, args)
            costs[job].append(cost)
            progress = f"{turn + 1}/{args.turns} {job.workload}, {job.contender}, {job.rows:,} rows"
            print(f"{progress}: {cost.wall:.1f} s, {cost.cpu:.1f} CPU s", file=sys.stderr)
    return costs


def parse_arguments() -> argparse.Namespace:
    def path(text: str) -> Path:
        return Path(text).absolute()  # A virtual environment's link to Python must not be followed.

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    add("--peers-python", type=path, help="the Python that has Daft, Ray and Spark")
    add("--tfx-python", type=path, help="the Python that has tfx-bsl")
    add("--baseline", type=path, metavar="CHECKOUT", help="run this other checkout too")
    add("--dir", type=path, default="build/benchmark", help="where models, files and results go")
    add("--scale", type=float, default=1.0, help="multiplies every job's rows")
    add("--turns", type=int, default=3)
    add("--from-runs", action="store_true", help="run nothing, and report DIR/runs.json")
    add("--update", type=path, metavar="PAGE", help="put the tables and the plot in this page")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    stored = args.dir / "runs.json"
    if not args.from_runs:
        args.dir.mkdir(parents=True, exist_ok=True)
        costs = run_turns(args)
        runs = [job._asdict() | cost._asdict() for job in costs for cost in costs[job]]
        stored.write_text(json.dumps(runs, indent=1))
    results = report.Results(json.loads(stored.read_text()))
    print(tables := report.tables(results))
    if args.update:
        report.update_page(args.update, tables)
        report.plot(results, args.update.with_suffix(".png"))


if __name__ == "__main__":
    main()
