"""Kinds of flag that several commands share."""

import argparse


def add_names(
    parser: argparse._ActionsContainer,
    flag: str,
    help: str,
    *,
    dest: str | None = None,
    metavar: str = "NAME",
) -> None:
    """Adds a flag that takes names: repeated, separated by commas, or both. Absent, it is None."""
    parser.add_argument(
        flag, action=_ExtendNames, nargs="+", metavar=metavar, help=help, dest=dest or None
    )


class _ExtendNames(argparse.Action):
    def __call__(self, parser, namespace, values, option_string=None) -> None:  # type: ignore[no-untyped-def]
        names = [name.strip() for value in values for name in value.split(",")]
        setattr(namespace, self.dest, [*(getattr(namespace, self.dest) or []), *names])
