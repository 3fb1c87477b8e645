"""Reads a job's inputs and output again, and names missing, extra and duplicate keys and damaged
files. Exits with 1 unless every input row came out exactly once."""

import argparse
import logging
from dataclasses import asdict

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", metavar="DIR", help="the --output of a job")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    from keyed_estimator.batch.verify import Finding, verify
    from keyed_estimator.core.values import to_json

    def listed(finding: Finding) -> str:
        more = ", ..." if finding.count > len(finding.keys) else ""
        return ", ".join(map(to_json, finding.keys)) + more

    report = verify(args.output)
    if repeats := report.duplicates:
        _log.warning("%d duplicate key(s): %s", repeats.count, listed(repeats))
    if args.json:
        print(to_json({"ok": report.ok, **asdict(report)}))
        return int(not report.ok)
    for name, problem in report.damaged.items():
        print(f"damaged: {name}: {problem}")
    for kind, finding in ("missing", report.missing), ("extra", report.extra):
        if finding:
            print(f"{kind}: {finding.count:,} row(s): {listed(finding)}")
    print(
        f"{'OK' if report.ok else 'FAILED'}: {report.rows_in:,} rows in, "
        f"{report.rows_predicted:,} predicted, {report.rows_failed:,} failed."
    )
    return int(not report.ok)
