"""Decides where a job writes, so that `--overwrite` never loses the last good result.

A job that overwrites a finished one writes to a staging folder below `_job/`. Its files take the
place of the old ones only when all of them are there.
"""

import contextlib
import os

from keyed_estimator import storage
from keyed_estimator.batch.folder import MANIFEST, PLAN, STATE, SUCCESS, OutputFolder, names_in
from keyed_estimator.batch.options import RunOptions
from keyed_estimator.batch.plan import Plan
from keyed_estimator.core.errors import UsageError, quoted

_STAGING = f"{STATE}/next"
# Exists while staged files replace the old ones, and says which of the two steps is under way.
_REPLACING, _REMOVING_OLD, _MOVING_NEW = f"{STATE}/replacing.json", "removing", "moving"


class Destination:
    """A job's `--output`.

    Attributes:
        final: The folder that the user named.
        working: The folder that the job writes to now: `final`, or the staging folder.
        earlier: The plan that is stored in `working`, if there is one.
    """

    def __init__(self, output: str | os.PathLike[str], options: RunOptions) -> None:
        self.final = self.working = OutputFolder(storage.absolute(output))
        self.earlier: Plan | None = None
        self._staging = OutputFolder(self.final.path(_STAGING))
        self._options = options
        self._current: Plan | None = None

    @property
    def is_staged(self) -> bool:
        return self.working != self.final

    def inspect(self) -> None:
        """Finds the earlier jobs in the folder, and refuses it unless the options allow them."""
        root, options = self.final.root, self._options
        if storage.is_local(root) and os.path.isfile(root):
            raise UsageError(f"The output {root} is a file. Pass a folder as --output.")
        self._current, staged = self.final.read_plan(), self._staging.read_plan()
        if (self._current or staged) and not (options.resume or options.overwrite):
            raise UsageError(
                f"{root} holds an earlier job. Pass --resume to continue it, "
                "--overwrite to replace it, or another --output."
            )
        present = () if self._current or staged or options.overwrite else self.final.sizes()
        if names := [name for name in present if not name.startswith(f"{STATE}/")]:
            raise UsageError(
                f"{root} already holds {quoted(names, limit=3)}. Pass another --output, or "
                "--overwrite to write beside these files, which stay."
            )
        if staged or (options.overwrite and self._current and self.final.has(MANIFEST)):
            self.working, self.earlier = self._staging, staged
        else:
            self.working, self.earlier = self.final, self._current

    def earlier_output(self) -> list[str]:
        """Returns the paths that the job in the final folder may have written."""
        return [*map(self.final.path, names_in(self._current))] if self._current else []

    def recover(self) -> None:
        """Completes a replacement that was interrupted, and looks again. The lock must be held."""
        if step := self.final.read(_REPLACING):
            self._replace(step)
        self.inspect()

    def start(self, plan: Plan) -> None:
        """Clears the working folder of an earlier job, and stores the new plan."""
        self.final.check_names_free(plan, self._current)
        self.working.remove_job(self.earlier)
        self.working.write(PLAN, plan.to_json())

    def publish(self, *, succeeded: bool) -> None:
        """Moves a staged job into the final folder, unless a failure would replace a success."""
        if self.is_staged and (succeeded or not self.final.has(SUCCESS)):
            self.final.write(_REPLACING, _REMOVING_OLD)
            self._replace(_REMOVING_OLD)
            self.working = self.final

    def _replace(self, step: str) -> None:
        """Each step can be repeated after a crash."""
        if step == _REMOVING_OLD:
            old = self.final.read_plan()
            if old and not self.final.has(
                PLAN
            ):  # The manifest goes first, so it cannot be the list.
                self.final.write(PLAN, old.to_json())
            self.final.remove_job(old)
            self.final.write(_REPLACING, _MOVING_NEW)
        self._staging.remove(SUCCESS, MANIFEST)
        self._staging.remove_temporary_files()
        for name in sorted(self._staging.sizes(), key=PLAN.__eq__):
            storage.move(self._staging.path(name), self.final.path(name))
        self.final.remove(_REPLACING)
        if storage.is_local(self._staging.root):
            for folder, _, _ in os.walk(self._staging.root, topdown=False):
                with contextlib.suppress(OSError):
                    os.rmdir(folder)
