"""Runs the command as `python -m keyed_estimator`."""

import sys

from keyed_estimator.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
