"""Runs the examples of one page of the docs, in order, in the current folder.

A `python` block runs in this process, and the `$ ` lines of a `console` block in a shell. A `text`
block right after a `python` one must be what that printed. `<!-- not run -->` skips a block.
"""

import contextlib
import io
import os
import re
import subprocess
import sys
from pathlib import Path

BLOCK = re.compile(
    r"(?ms)(?P<skip><!-- not run -->\s*)?^```(?P<kind>\w*)\n(?P<code>.*?)^```\n"
    r"(?:\n```text\n(?P<printed>.*?)^```$)?"
)


def examples(page):
    blocks = BLOCK.finditer(page.read_text(encoding="utf-8"))
    return [b for b in blocks if b["kind"] in ("python", "console") and not b["skip"]]


def run(page):
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for block in examples(page):
        if block["kind"] == "console":
            for command in re.findall(r"(?m)^\$ ((?:.*\\\n)*.*)", block["code"]):
                subprocess.run(command, shell=True, check=True)
            continue
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(block["code"], str(page), "exec"), vars(sys.modules["__main__"]))
        assert block["printed"] in (None, printed.getvalue()), printed.getvalue()
