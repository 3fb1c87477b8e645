"""Turns the benchmark's runs into tables and a plot."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from cases import CONTENDERS, FEW_ROWS, PEERS, WORKLOADS

_TABLES = re.compile(r"(?s)(?<=<!-- results -->\n).*(?=<!-- end of results -->)")


class Results:
    """Figures from the runs. A figure is NaN if a run that it needs was left out."""

    def __init__(self, runs: list[dict]) -> None:
        self._runs: dict[tuple[str, str], dict[int, list[dict]]] = defaultdict(dict)
        for run in runs:
            self._runs[run["workload"], run["contender"]].setdefault(run["rows"], []).append(run)

    def sizes(self, workload: str, contender: str) -> list[int]:
        """Returns the numbers of rows that the contender ran on, in rising order."""
        return sorted(self._runs.get((workload, contender), ()))

    def median(self, workload: str, contender: str, field: str, size: int = -1) -> float:
        """Returns a field's median. `size` is a position in `sizes`, by default the longest job."""
        if not (sizes := self.sizes(workload, contender)):
            return math.nan
        return statistics.median(run[field] for run in self._runs[workload, contender][sizes[size]])

    def rates(self, workload: str, contender: str) -> list[float]:
        """Returns each turn's rows per CPU second."""
        if not (sizes := self.sizes(workload, contender)):
            return [math.nan]
        few, start_up = 0, 0.0
        if len(sizes) > 1:
            few, start_up = FEW_ROWS, self.median(workload, contender, "cpu", 0)
        seconds = [run["cpu"] - start_up for run in self._runs[workload, contender][sizes[-1]]]
        return [(sizes[-1] - few) / spent if spent > 0 else math.nan for spent in seconds]

    def rate(self, workload: str, contender: str = "ours") -> float:
        return statistics.median(self.rates(workload, contender))


def targets(results: Results) -> Iterator[tuple[str, float, str, float]]:
    """Yields each target's title, the figure found, and how it must compare with what."""
    rate, median = results.rate, results.median

    def against(workload: str, other: str, least: float, ours: str = "ours", title: str = ""):
        title = f"{WORKLOADS[workload].title}, against {title or CONTENDERS[other].title}"
        return title, rate(workload, ours) / rate(workload, other), ">=", least

    for workload, times_peer, times_bare in ("csv", 1.8, 0.9), ("parquet", 2.3, 1.5):
        ran = [peer for peer in PEERS if rate(workload, peer) > 0] or PEERS
        best = max(ran, key=lambda peer: rate(workload, peer))
        name = f" ({CONTENDERS[best].title})" if rate(workload, best) > 0 else ""
        yield against(workload, best, times_peer, title=f"the fastest peer{name}")
        yield against(workload, "bare", times_bare, title="the bare call")
    yield against("keras", "script", 1.5, title="the script")
    title = f"{WORKLOADS['example'].title}, against the raw signature"
    yield title, rate("example") / rate("parquet"), ">=", 0.8
    yield against("tfrecord", "tfx-bsl", 15)
    yield against("matrix", "bare", 0.95, title="the bare call")
    yield against("distinct", "no-optimize", 0.95, title="`--no-optimize`")
    rows = (results.sizes("wide", "ours") or [WORKLOADS["wide"].rows["ours"]])[-1]
    yield f"2,000 features, {rows:,} rows: CPU s", median("wide", "ours", "cpu"), "<=", 20
    yield against("dicts", "run-inference", 1, ours="transform")
    speed_up = median("csv", "ours", "wall") / median("csv", "two-workers", "wall")
    yield "Two workers against one, whole job", speed_up, ">=", 1.5
    peaks = [median(name, "ours", "largest") for name in WORKLOADS if results.sizes(name, "ours")]
    yield "Peak GB of a worker, in any workload", max(peaks, default=math.nan) / 1024, "<=", 1
    growth = median("csv", "ours", "largest") / median("csv", "ours", "largest", -2)
    yield "Peak memory at ten times the rows", growth, "<=", 1.25
    yield against("parquet", "no-row-check", 0.95, title="`--skip-row-check`")
    yield "1% bad rows, against the clean rate", rate("bad") / rate("csv"), ">=", 0.5


def tables(results: Results) -> str:
    """Returns the rates and the targets as Markdown."""
    head = ["Work", "Contender", "Rows per CPU second", "Rows", "Wall s", "Start-up s", "Peak MB"]
    rates = [head, ["---"] * len(head)]
    for name, workload in WORKLOADS.items():
        title = workload.title
        for key in (key for key in CONTENDERS if results.sizes(name, key)):
            rates.append([title, CONTENDERS[key].title, *_figures(results, name, key)])
            title = ""
    verdicts = [["Measure", "Found", "Target", ""], ["---"] * 4]
    for title, found, relation, target in targets(results):
        met = found >= target if relation == ">=" else found <= target
        cells = [f"{found:.2f}", f"{relation} {target}", "met" if met else "**missed**"]
        verdicts.append([title, *(["", cells[1], "not run"] if math.isnan(found) else cells)])
    return "\n".join("".join(f"| {' | '.join(row)} |\n" for row in t) for t in (rates, verdicts))


def _figures(results: Results, workload: str, contender: str) -> list[str]:
    rates, sizes = results.rates(workload, contender), results.sizes(workload, contender)
    rate = _rounded(statistics.median(rates))
    if len(rates) > 1:
        rate += f" ({_rounded(min(rates))} to {_rounded(max(rates))})"
    if contender == "bare":
        return [rate, f"{sizes[-1]:,}", "", "", ""]
    wall, largest, total = (
        results.median(workload, contender, field) for field in ("wall", "largest", "total")
    )
    start_up = f"{results.median(workload, contender, 'wall', 0):.1f}" if len(sizes) > 1 else ""
    return [rate, f"{sizes[-1]:,}", f"{wall:.1f}", start_up, f"{largest:,.0f} / {total:,.0f}"]


def _rounded(rate: float) -> str:
    return f"{float(f'{rate:.3g}'):,.0f}"


def update_page(page: Path, text: str) -> None:
    """Replaces what stands between the page's two `results` comments."""
    content, count = _TABLES.subn(lambda _: f"\n{text}\n", page.read_text())
    if not count:
        raise SystemExit(f"{page} has no <!-- results --> and <!-- end of results --> lines.")
    page.write_text(content)


def plot(results: Results, path: Path) -> None:
    """Draws the census rates of this project, its peers and the bare call."""
    from matplotlib.figure import Figure

    figure = Figure((10, 3), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True)
    for axes, workload in zip(panels, ("csv", "parquet"), strict=True):
        rates = {key: results.rate(workload, key) for key in ("ours", "bare", *PEERS)}
        keys = sorted((key for key in rates if rates[key] > 0), key=rates.get)
        colors = [{"ours": "#1a73e8", "bare": "#d5d8dc"}.get(key, "#8a9199") for key in keys]
        bars = axes.barh(
            [CONTENDERS[k].title for k in keys], [rates[k] for k in keys], color=colors
        )
        axes.bar_label(bars, fmt=_rounded, padding=3)
        axes.set(title=WORKLOADS[workload].title, xticks=[], xlabel="Rows per CPU second")
        axes.margins(x=0.25)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
