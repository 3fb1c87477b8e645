"""Says what a keyed copy changes for those who call the model."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from keyed_estimator.core.errors import quoted
from keyed_estimator.savedmodel.keying.plan import Edit


class Change(NamedTuple):
    """One keyed signature. `effects` are on calls that worked before, so a new one has none."""

    signature: str
    keys: Sequence[str]
    copied_from: str | None
    effects: Sequence[str]


def change_of(edit: Edit) -> Change:
    """Describes an edit from the caller's side."""
    if edit.name != edit.source.name:
        return Change(edit.name, list(edit.keys), edit.source.name, [])
    return Change(edit.name, list(edit.keys), None, list(_effects(edit)))


def _effects(edit: Edit) -> Iterator[str]:
    source = edit.source
    if edit.new_inputs:
        yield f"a call without the input {quoted(edit.new_inputs)} is now refused"
    required = {name for name, feature in (source.features or {}).items() if feature.required}
    if newly_required := [name for name in edit.parsed_keys if name not in required]:
        yield f"an Example without the feature {quoted(newly_required)} is now refused"
    if source.method in ("classify", "regress"):
        yield f"it now answers :predict, and no longer :{source.method}"
    if len(source.outputs) == 1:
        yield f"a REST reply now names its outputs, where it was the bare {quoted(source.outputs)}"
    else:
        yield f"a reply now holds {quoted(edit.keys)} too"
