from types import SimpleNamespace

import pytest

from tests import jobs


@pytest.fixture
def predict(cli, doubler, tmp_path):
    """Runs `predict` on some content, by default with the unkeyed y = 2x and `--key id`."""

    def run(content, *flags, name="in.csv", model=doubler, key="id", output="out"):
        source = tmp_path / name
        if content is not None:
            source.parent.mkdir(exist_ok=True)
            source.write_bytes(content.encode() if isinstance(content, str) else content)
        out = tmp_path / output
        keys = ["--key", key] if key else []
        code, stdout, stderr = cli(
            "predict", "--model", model, "--input", source, "--output", out, *keys, *flags
        )
        finished = code in (0, 3)
        assert code == 2 or (out / "_manifest.json").exists() == finished, stderr
        result = SimpleNamespace(code=code, stdout=stdout, stderr=stderr, out=out)
        if finished:
            result.rows, result.errors = jobs.predictions(out), jobs.errors(out)
            result.y = {str(row.get("id")): row.get("y") for row in result.rows}
            result.failed = [(e["key"].get("id"), e.get("line"), e["code"]) for e in result.errors]
            counts = jobs.manifest(out)
            assert counts["rows_predicted"] == len(result.rows)
            assert counts["rows_failed"] == len(result.errors)
            assert counts["rows_in"] == len(result.rows) + len(result.errors)
            assert (out / "_SUCCESS").exists() == (code == 0)
            verified = cli("verify", out)
            assert verified[0] == 0, verified
        return result

    return run
