"""Copies a SavedModel, with keys added to its signatures. The source is never changed."""

import argparse

from keyed_estimator.cli.arguments import add_names
from keyed_estimator.core.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a SavedModel, or a folder of versions")
    parser.add_argument("out", metavar="OUT", help="a new folder, which will mirror MODEL")
    add_names(
        parser,
        "--key",
        "a key to add; TYPE is string (the default), int64 or int32",
        dest="keys",
        metavar="NAME[:TYPE]",
    )
    parser.add_argument(
        "--as",
        dest="as_",
        metavar="NAME",
        help="add one keyed signature of this name, and leave the others as they are",
    )
    parser.add_argument("--signature", metavar="NAME", help="the signature that --as copies")
    add_names(parser, "--tags", "key only the meta graph with these tags", metavar="TAG")


def run(args: argparse.Namespace) -> int:
    if not args.keys:
        raise UsageError("add-key needs --key NAME, as in --key id or --key id:int64.")

    from keyed_estimator.savedmodel.add_keys import write_keyed_copy

    path, changes = write_keyed_copy(
        args.model, args.out, args.keys, as_=args.as_, signature=args.signature, tags=args.tags
    )
    print(f"Wrote {path}")
    for change in changes:
        origin = f"is new: {change.copied_from}, with" if change.copied_from else "now returns"
        print(f"  {change.signature} {origin} {', '.join(change.keys)}")
        for effect in change.effects:
            print(f"    - {effect}")
    if any(change.effects for change in changes):
        print("To leave existing calls as they are, add the keyed signature with --as NAME.")
    else:
        print("No existing call changes.")
    return 0
