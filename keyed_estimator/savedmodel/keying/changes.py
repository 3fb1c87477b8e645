"""Describes what a keyed copy changes for the model's callers."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from keyed_estimator.core.errors import quoted
from keyed_estimator.core.no_value import FILLERS
from keyed_estimator.core.signature import Signature
from keyed_estimator.savedmodel.keying.plan import Edit


class Change(NamedTuple):
    """One keyed signature.

    Attributes:
        copied_from: The source signature, or None if this one takes the place of an existing one.
        effects: How calls that worked before are affected. A new signature has none.
        notes: What a caller of a `--columns` signature needs to know about its inputs.
    """

    signature: str
    keys: Sequence[str]
    copied_from: str | None
    effects: Sequence[str]
    notes: Sequence[str]


def change_of(edit: Edit) -> Change:
    """Describes an edit from the caller's side."""
    keys = [*edit.keys, *(edit.source.keys if edit.columns else ())]
    if edit.replaces is None:
        return Change(edit.name, keys, edit.source.name, [], list(_notes(edit)))
    return Change(edit.name, keys, None, list(_effects(edit, edit.replaces)), list(_notes(edit)))


def _effects(edit: Edit, old: Signature) -> Iterator[str]:
    if edit.columns:
        yield f"a call that sends {quoted(old.inputs)} is now refused"
    elif edit.new_inputs:
        yield f"a call without the input {quoted(edit.new_inputs)} is now refused"
    required = {name for name, feature in (old.features or {}).items() if feature.required}
    if newly_required := [name for name in edit.parsed_keys if name not in required]:
        yield f"an Example without the feature {quoted(newly_required)} is now refused"
    if old.method in ("classify", "regress"):
        yield f"it now answers :predict, and no longer :{old.method}"
    if dropped := [name for name in old.outputs if name not in edit.outputs]:
        yield f"a reply no longer holds {quoted(dropped)}"
    if edit.keys and len(old.outputs) == 1:
        yield f"a REST reply now names its outputs, where it was the bare {quoted(old.outputs)}"
    elif edit.keys:
        yield f"a reply now holds {quoted(edit.keys)} too"


def _notes(edit: Edit) -> Iterator[str]:
    if not edit.columns:
        return
    yield f"it takes {quoted(edit.new_inputs)}"
    for name, column in edit.columns.items():
        if name != column.feature:
            yield f"the feature {column.feature!r} is called {name!r}, so that Python can load it"
    taken = {column.feature for column in edit.columns.values()}
    if absent := [name for name in edit.source.features or () if name not in taken]:
        yield f"the model gets no value for {quoted(absent)}"
    spelling = {"string": '""', "float32": "NaN", "int64": FILLERS["int64"]}
    for dtype, filler in spelling.items():
        names = [n for n, c in edit.columns.items() if c.mark and c.spec.dtype.name == dtype]
        if names:
            yield f"{filler} means no value in {quoted(names)}"
