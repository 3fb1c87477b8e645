"""Checks that a row's result does not depend on the other rows in its call, and acts if it does.

Some rows of a real call are scored again, alone and in another order. A difference may only be
rounding, since kernels change with the size of a call. So a row that differs is scored once more in
a call of the same size that holds only copies of it. If that changes its result, other rows did.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import pyarrow as pa

from keyed_estimator.core.errors import ModelError
from keyed_estimator.core.rows import Columns
from keyed_estimator.scoring.differences import RowValue, same_bits, typical_size
from keyed_estimator.scoring.feeds import group_rows
from keyed_estimator.scoring.findings import RowCheckResult
from keyed_estimator.scoring.traits import RowTraits, Trait

# Scores the rows at some positions of the current batch.
Call = Callable[[np.ndarray], Columns]

# A call is checked if its rows differ in a trait that fewer than this many checks have covered.
_CHECKS_PER_TRAIT = 3
_MAX_ROWS_FOR_TRAITS, _MAX_ROWS_PER_CHECK = 6, 16
# Other checks are paid for with credit, counted in calls. The first credit lets every row of a
# small input be checked. After that a call earns 2% of its cost, with 1,000 rows counted as a call.
_FIRST_CREDIT, _FIRST_SECONDS = 80.0, 0.12
_EARNED_SHARE, _ROWS_PER_CALL, _MIN_CREDIT = 0.02, 1000, 3

# Relative differences. Above the first, a row is examined. Above the second, other rows changed its
# result. Above the third, in most rows, the size of the call or the row's position did.
_SUSPICIOUS, _CHANGED, _BEYOND_ROUNDING = 1e-5, 1e-4, 2e-2
# Copies of one row give a few different roundings at most.
_COPIES_COMPARED, _MAX_ROUNDINGS = 32, 8


class RowCheck:
    """Decides which rows may share a call, and checks calls before their results are used."""

    def __init__(self, *, enabled: bool) -> None:
        self.result = RowCheckResult("not_needed" if enabled else "skipped")
        self._equal_in: set[str] = set()  # The kinds of trait in which a call's rows must be equal.
        self._checks: Counter[Trait | None] = Counter()
        self._credit, self._seconds = _FIRST_CREDIT, 0.0
        self._verified_constant: Columns | None = None
        self._has_repeated = False
        self._random = np.random.default_rng(0)

    def take_result(self) -> RowCheckResult:
        """Returns what was found so far, and starts the count of checked rows again."""
        result, self.result = self.result, replace(self.result, rows_checked=0)
        return result

    def split(self, traits: RowTraits, positions: np.ndarray) -> list[np.ndarray]:
        """Divides rows into the groups that may share a call."""
        if self.result.result == "mixed":
            return list(positions[:, np.newaxis])
        if not self._equal_in or len(positions) == 1:
            return [positions]
        return group_rows(positions, [traits[t] for t in traits if t.kind in self._equal_in])

    def accepts(
        self, traits: RowTraits, positions: np.ndarray, results: Columns, call: Call
    ) -> bool:
        """Whether a call's results can be used. If not, `split` now divides its rows further.

        Raises:
            ModelError: Rows depend on each other, and scoring them alone is no remedy.
        """
        results = {n: c for n, c in results.items() if n not in self.result.random_outputs}
        if self.result.result == "skipped" or not results:
            return True
        if len(positions) == 1:
            if not self._has_repeated:
                self._find_random(positions, results, call)
            return True
        self._credit += _EARNED_SHARE * (1 + len(positions) / _ROWS_PER_CALL)
        first = {name: column[:1] for name, column in results.items()}
        is_constant = all(same_bits(column[1:], column[:-1]) for column in results.values())
        sample = self._choose_rows(
            traits, positions, is_constant and first != self._verified_constant
        )
        if sample.size:
            began = time.perf_counter()
            is_accepted = self._check(traits, positions, results, sample, call)
            self._pay(len(sample), time.perf_counter() - began)
            if not is_accepted:
                return False
        if is_constant:
            self._verified_constant = first
        elif len(sample) < len(positions):
            self._note_unchecked(traits, positions)
        return True

    def _choose_rows(self, traits: RowTraits, positions: np.ndarray, needed: bool) -> np.ndarray:
        """Returns the rows to score alone, as indices into `positions`."""
        count, chosen = len(positions), set()
        if needed or self._checks[None] < _CHECKS_PER_TRAIT:
            chosen |= {0, count - 1}
            self._checks[None] += 1
        for trait in sorted(traits, key=lambda trait: trait.kind == "values"):
            if self._checks[trait] >= _CHECKS_PER_TRAIT or not traits.varies(trait, positions):
                continue
            numbers = traits[trait][positions]
            if trait.kind != "values" or len({numbers[index] for index in chosen}) < 2:
                with_pair = chosen | {self._shorter_row(numbers), int(numbers.argmax())}
                if len(with_pair) > _MAX_ROWS_FOR_TRAITS:
                    continue
                chosen = with_pair
            self._checks[trait] += 1
        if self._credit >= _MIN_CREDIT:
            extra = min(count, int(self._credit) - 1, _MAX_ROWS_PER_CHECK)
            chosen.update(self._random.choice(count, extra, replace=False))
        return np.array(sorted(chosen), np.int64)

    def _shorter_row(self, lengths: np.ndarray) -> int:
        """Padding changes the shorter rows, but may leave an empty one with the same result."""
        shorter = np.flatnonzero((lengths < lengths.max()) & (lengths != 0))
        return int(self._random.choice(shorter) if shorter.size else lengths.argmin())

    def _check(
        self,
        traits: RowTraits,
        positions: np.ndarray,
        results: Columns,
        sample: np.ndarray,
        call: Call,
    ) -> bool:
        if self.result.result == "not_needed":
            self.result = replace(self.result, result="independent")
        alone = {int(row): _score_alone(row, call) for row in positions[sample]}
        reordered = positions[sample[::-1]]
        calls = [(positions, results, sample)]
        if (again := _try(call, reordered)) is not None:
            calls.append((reordered, again, np.arange(len(reordered))))
        for rows, outputs, compared in calls:
            outputs = {name: outputs[name] for name in results}
            if dependent := self._dependent_outputs(rows, outputs, compared, alone, call):
                finite = [
                    n
                    for n in dependent
                    if all(RowValue.of(outputs[n], i).is_finite for i in compared)
                ]
                self._fall_back(
                    traits,
                    positions,
                    dependent,
                    call,
                    must_answer=dict.fromkeys(finite, rows[compared]),
                )
                return False
        return True

    def _dependent_outputs(
        self,
        positions: np.ndarray,
        results: Columns,
        sample: np.ndarray,
        alone: dict[int, Columns | None],
        call: Call,
    ) -> list[str]:
        """Returns the outputs in which a sampled row differs from itself alone, beyond rounding."""
        copies: dict[int, Columns | None] = {}
        dependent = []
        for name, column in results.items():
            scale = typical_size(column)
            gaps = [
                _gap(column, index, alone[positions[index]], name, 0, scale) for index in sample
            ]
            if max(gaps) <= _SUSPICIOUS:
                continue
            index = int(sample[np.argmax(gaps)])
            if index not in copies:
                copies[index] = _try(call, np.full_like(positions, positions[index]))
            same_size = copies[index]
            if (
                _gap(column, index, same_size, name, index, scale) > _tolerance(column, index)
                or np.mean(np.array(gaps) > _BEYOND_ROUNDING) >= 0.5
                or (same_size and _count_distinct(same_size[name]) > _MAX_ROUNDINGS)
            ):
                dependent.append(name)
        if dependent:
            self._find_random(positions, results, call)
        return [name for name in dependent if name not in self.result.random_outputs]

    def _find_random(self, positions: np.ndarray, results: Columns, call: Call) -> None:
        """Repeats a call, and notes the outputs that change."""
        self._has_repeated = True
        again = _try(call, positions) or results
        for name, column in results.items():
            if not same_bits(column, again[name]):
                scale, rows = typical_size(column), range(min(len(column), 1024))
                if any(_gap(column, i, again, name, i, scale) > _CHANGED for i in rows):
                    random_outputs = sorted({*self.result.random_outputs, name})
                    self.result = replace(self.result, random_outputs=tuple(random_outputs))

    def _fall_back(
        self,
        traits: RowTraits,
        positions: np.ndarray,
        dependent: list[str],
        call: Call,
        *,
        must_answer: dict[str, np.ndarray],
    ) -> None:
        """Falls back to calls of equal lengths if padding may be the cause, else to single rows.

        Args:
            must_answer: For some outputs, rows that had a finite result and so need one alone too.
        """
        uneven = [t for t in traits if t.kind != "values" and traits.varies(t, positions)]
        if uneven and _longest_row_is_unchanged(traits, uneven, positions, dependent, call):
            kind = "length" if any(trait.kind == "length" for trait in uneven) else "words"
            self._equal_in.add(kind)
            self._checks.clear()
            padded = sorted({*self.result.padded, *map(str, uneven)})
            self.result = replace(self.result, result="padded", padded=tuple(padded))
        else:
            for name, rows in must_answer.items():
                _require_answers_alone(name, rows, call)
            self.result = replace(self.result, result="mixed", mixed_outputs=tuple(dependent))
        try:
            self.result.check_no_row_was_missed()
        finally:
            self.result = replace(self.result, unchecked=None)

    def _note_unchecked(self, traits: RowTraits, positions: np.ndarray) -> None:
        known = self.result.unchecked or ()
        uneven = [
            str(trait)
            for trait in traits
            if trait.kind != "values"
            and str(trait) not in known
            and traits.varies(trait, positions)
        ]
        self.result = replace(self.result, unchecked=(*known, *uneven))

    def _pay(self, rows: int, seconds: float) -> None:
        self.result = replace(self.result, rows_checked=self.result.rows_checked + rows)
        self._seconds += seconds
        self._credit = max(self._credit - rows - 1, 0) if self._seconds < _FIRST_SECONDS else 0


def _try(call: Call, positions: np.ndarray) -> Columns | None:
    try:
        return call(positions)
    except ModelError:
        return None


def _score_alone(row: int, call: Call) -> Columns | None:
    """A graph that cannot run a single row, because it squeezes that axis away, gets it twice."""
    return _try(call, np.array([row])) or _try(call, np.array([row, row]))


def _gap(
    column: pa.Array, index: int, other: Columns | None, name: str, other_index: int, scale: float
) -> float:
    if other is None:
        return np.inf
    return RowValue.of(column, index).difference(RowValue.of(other[name], other_index), scale)


def _tolerance(column: pa.Array, index: int) -> float:
    dtype = RowValue.of(column, index).values.dtype
    return max(_CHANGED, 4 * float(np.finfo(dtype).eps)) if dtype.kind == "f" else _CHANGED


def _count_distinct(column: pa.Array) -> int:
    return len(set(map(repr, column[:_COPIES_COMPARED].to_pylist())))


def _longest_row_is_unchanged(
    traits: RowTraits, uneven: Iterable[Trait], positions: np.ndarray, names: list[str], call: Call
) -> bool:
    """Padding leaves a row unchanged beside shorter ones. Other dependence seldom does."""
    lengths = np.stack([traits[trait][positions] for trait in uneven], axis=1)
    longest = lengths.sum(axis=1).argmax()
    is_shorter = (lengths <= lengths[longest]).all(axis=1)
    is_shorter[longest] = False
    rows = positions[[longest, *np.flatnonzero(is_shorter)[:_MAX_ROWS_PER_CHECK]]]
    beside, copies = _try(call, rows), _try(call, np.full_like(rows, rows[0]))
    if beside is None or copies is None:
        return True
    return all(
        _gap(beside[name], 0, copies, name, 0, typical_size(beside[name])) <= _BEYOND_ROUNDING
        for name in names
    )


def _require_answers_alone(name: str, rows: np.ndarray, call: Call) -> None:
    for row in rows:
        try:
            if RowValue.of(call(np.array([row]))[name], 0).is_finite:
                continue
            outcome = "gives NaN or infinity"
        except ModelError as error:
            outcome = f"fails ({str(error).rstrip('.')})"
        raise ModelError(
            f"The model's output {name!r} depends on the other rows in a call, so each row would "
            f"have to be scored alone. But a row alone {outcome}. Export a model that treats rows "
            "independently, or pass --skip-row-check to accept scores that depend on the batch."
        )
