"""`batch_predict`: from input files to parts and a manifest."""

import contextlib
import os
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from keyed_estimator.batch import plan as planning
from keyed_estimator.batch import storage
from keyed_estimator.batch.folder import (
    ATTEMPT,
    ERRORS,
    MANIFEST,
    SUCCESS,
    OutputFolder,
    names_in,
    receipt_name,
)
from keyed_estimator.batch.inputs import Patterns, find_inputs
from keyed_estimator.batch.manifest import ErrorBudget, JobResult, Receipt, Warnings, totals
from keyed_estimator.batch.plan import Job, Split
from keyed_estimator.batch.pool import WorkerPool, default_size
from keyed_estimator.batch.progress import following, progress_bar
from keyed_estimator.batch.runners import runner_of
from keyed_estimator.batch.sources import column_types, open_sources, with_keys
from keyed_estimator.batch.storage import FileInfo
from keyed_estimator.batch.worker import describe_error
from keyed_estimator.core.errors import JobError, TooManyBadRowsError, UsageError, quoted
from keyed_estimator.core.keys import Names, as_names
from keyed_estimator.formats.layout import ReadOptions
from keyed_estimator.formats.part import PartSpec
from keyed_estimator.scoring.spec import ScoringSpec

# How many a cluster is taken to have, when its splits are planned.
_CLUSTER_WORKERS = 32


def batch_predict(
    model: str | os.PathLike[str],
    inputs: Patterns,
    output: str | os.PathLike[str],
    *,
    keys: Names = None,
    keep: Names = None,
    row_key: bool = False,
    signature: str | None = None,
    tags: Names = None,
    select: Names = None,
    output_format: str = "jsonl",
    binary: Names = None,
    spreadsheet_safe: bool = False,
    input_format: str | None = None,
    header_names: str | Sequence[str] | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    skip_rows: int | None = None,
    workers: int | None = None,
    batch_size: int | None = None,
    split_size: int | None = None,
    max_errors: int | str = 0,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = False,
    beam_options: Sequence[str] = (),
    **connection: Any,
) -> JobResult:
    """Scores files with a Beam job. Each row comes out once: in a part, or under `_errors/`.

    The keyword arguments are the flags of `keyed-estimator predict`, whose help explains each.

    Args:
        model: A SavedModel, a folder of versions, a trainer's folder, or a served model's URL.
        inputs: Files, folders and globs.
        output: A folder that is new or empty, unless `resume` or `overwrite` is set.
        progress: Whether to draw a progress bar on stderr.
        beam_options: Beam's flags, such as `["--runner=DaskRunner"]`.
        connection: For a served model, the options of `Client`: `features_from`, `timeout`,
            `retry_for` (here 300 s), `headers`, `ca_file`, `cert_file` and `key_file`.

    Raises:
        UsageError: A mistake, found before any row was scored or any file removed.
        TooManyBadRowsError: The job ran to its end, with more bad rows than `max_errors`.
        KeyedEstimatorError: The job failed and left no manifest. `resume` goes on from there.
    """
    began, warnings, flags = time.monotonic(), Warnings(), tuple(beam_options)
    budget = ErrorBudget.parse(max_errors)
    reading = ReadOptions(input_format, header_names, delimiter, decimal, encoding, skip_rows)
    _check_positive({"--workers": workers, "--batch-size": batch_size, "--split-size": split_size})
    runner = runner_of(flags)
    if runner and workers:
        raise UsageError(f"--workers is for local jobs, and {runner} has its own. Drop it.")

    storage.configure(flags)
    folder = OutputFolder(storage.absolute(output))
    earlier = folder.check_free(resume=resume, overwrite=overwrite)
    files = find_inputs(inputs, but=[*map(folder.path, names_in(earlier))] if earlier else ())
    source = ScoringSpec.of(
        model,
        keys=keys,
        keep=keep,
        select=select,
        signature=signature,
        tags=tags,
        batch_size=batch_size,
        **connection,
    ).pinned()

    with contextlib.ExitStack() as stack:
        crew = None
        if runner is None:
            crew = stack.enter_context(
                WorkerPool(source, workers or default_size(source, files), flags)
            )
        # Only now, so that the other workers start up while Beam is imported.
        from keyed_estimator.beam.executor import make_pipeline

        pipeline = make_pipeline(flags, crew.size if crew else 1)
        described = crew.signature if crew else source.read_signature()
        source = with_keys(source, described, row_key)
        mapping = source.mapping(described)
        sources = open_sources(files, mapping, row_key, reading, warnings.add)
        types = column_types(mapping, sources, row_key)
        binary = as_names(binary, "--binary")
        part = PartSpec(
            output_format, types, mapping.keys, mapping.carried, binary, spreadsheet_safe
        )
        job = Job(source, mapping, part, folder, row_key, batch_size, flags)
        plan = planning.describe_job(job, files, reading)

        stack.enter_context(folder.locked())
        earlier = folder.check_free(resume=resume, overwrite=overwrite)
        if resume and earlier:
            planning.check_unchanged(earlier, plan)
            plan["splits"] = earlier["splits"]
        else:
            pieces = planning.count_pieces(
                files, crew.size if crew else _CLUSTER_WORKERS, split_size
            )
            plan["splits"] = planning.plan_splits(files, sources, pieces)
            folder.start(plan, earlier)
        splits = planning.splits_of(plan, sources)
        done = _reopen(folder, len(splits))

        may_give_up = not budget.allows(10**12, 10**12) and not any(
            r.predictions.rows for r in done
        )
        job = planning.with_splits(job, splits, may_give_up=may_give_up, attempt=uuid.uuid4().hex)
        finished = {receipt.split for receipt in done}
        if remaining := [split for split in splits if split.index not in finished]:
            _run(pipeline, job, remaining, crew, progress)
        receipts = _commit(job, plan, files, budget, warnings)

    result = JobResult(
        output=folder.root,
        **totals(receipts, budget),
        parts=[folder.path(receipt.predictions.path) for receipt in receipts],
        error_parts=[folder.path(receipt.errors.path) for receipt in receipts if receipt.errors],
        warnings=list(warnings.values()),
        rows_resumed=sum(receipt.rows_in for receipt in done),
        seconds=time.monotonic() - began,
    )
    if result.status != "succeeded":
        first = next(receipt.first_error for receipt in receipts if receipt.first_error)
        raise TooManyBadRowsError(
            f"{result.rows_failed:,} of {result.rows_in:,} rows failed, and --max-errors is "
            f"{max_errors}. {describe_error(first)} All are in {folder.path(ERRORS)}.",
            result,
        )
    return result


def _check_positive(numbers: Mapping[str, int | None]) -> None:
    for flag, number in numbers.items():
        if number is not None and number < 1:
            raise UsageError(f"{flag} must be at least 1, but is {number}.")


def _reopen(folder: OutputFolder, splits: int) -> list[Receipt]:
    """Takes back any claim that the job is complete. Returns the receipts whose files are whole."""
    storage.delete(map(folder.path, (SUCCESS, MANIFEST)))
    folder.sweep()
    sound = []
    for receipt in folder.receipts(splits).values():
        if any(map(folder.damage, receipt.files)):
            storage.delete([folder.path(receipt_name(receipt.split))])
        else:
            sound.append(receipt)
    return sound


def _run(
    pipeline: Any, job: Job, splits: list[Split], crew: WorkerPool | None, progress: bool
) -> None:
    """Scores the splits. However that ends, workers are told to stop and leftovers are swept."""
    from keyed_estimator.beam.executor import run_pipeline

    with contextlib.ExitStack() as stack:
        stack.callback(job.folder.sweep)
        advance = stack.enter_context(progress_bar(splits, progress))
        if crew:
            crew.run(job, advance, partial(run_pipeline, pipeline, job, splits, local=True))
            return
        job.folder.write(ATTEMPT, job.attempt)
        stack.callback(storage.delete, [job.folder.path(ATTEMPT)])
        if progress:
            stack.enter_context(following(job.folder, splits, advance))
        run_pipeline(pipeline, job, splits, local=False)


def _commit(
    job: Job,
    plan: dict[str, Any],
    files: Sequence[FileInfo],
    budget: ErrorBudget,
    warnings: Warnings,
) -> list[Receipt]:
    """Writes the manifest, if every split has its receipt and the inputs are as they were."""
    folder = job.folder
    receipts = list(folder.receipts(job.splits).values())
    if len(receipts) < job.splits:
        raise JobError(
            f"The pipeline ended, but only {len(receipts)} of {job.splits} splits were scored. "
            "--resume scores the rest."
        )
    if changed := [file.path for file in files if storage.match(file.path) != [file]]:
        raise JobError(
            f"{quoted(changed, limit=3)} changed while the job read it. "
            "Start again with --overwrite."
        )
    for receipt in receipts:
        for kind, message in receipt.warnings.items():
            warnings.add(kind, message)
    counts = totals(receipts, budget)
    if not counts["rows_in"]:
        warnings.add("empty", "The input has no rows.")
    parts = [asdict(receipt.predictions) for receipt in receipts]
    errors = [{"split": r.split, **asdict(r.errors)} for r in receipts if r.errors]
    summary = {"format_version": plan["format_version"], **counts, "warnings": [*warnings.values()]}
    folder.write(MANIFEST, summary | plan | {"parts": parts, "error_parts": errors})
    if counts["status"] == "succeeded":
        folder.write(SUCCESS, None)
    return receipts
