import json
import subprocess
import sys
from pathlib import Path

BENCHMARK = Path(__file__).parents[2] / "benchmarks/serving_load.py"


def test_under_load_no_request_fails_and_no_key_strays():
    command = [sys.executable, BENCHMARK, "--requests=1000", "--large-rows=3000"]
    *phases, ratios = [json.loads(line) for line in subprocess.check_output(command).splitlines()]
    assert [phase["requests"] for phase in phases] == [1000, 200, 200, 0, 0]
    assert set(ratios["large_rest_over_grpc"]) == {"busy", "idle"}
    assert {outcome for p in phases for outcome in p["outcomes"]} == {"version 1", "version 2"}
