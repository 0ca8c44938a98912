"""A measurement beside its peers, and how it is taken and shown."""

import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

Samples = dict[str, list[float]]

SMALL = "BENCH_SMALL"


@dataclass(frozen=True)
class Row:
    """The first of `samples` is held to `target` times the second, or with no peer to `target`."""

    work: str
    unit: str
    samples: Samples
    target: float
    more_is_better: bool = False

    @property
    def ratio(self) -> float:
        own, peer, *_ = (*map(statistics.median, self.samples.values()), 1.0)
        return own / peer

    @property
    def is_met(self) -> bool:
        return self.ratio >= self.target if self.more_is_better else self.ratio <= self.target

    def as_markdown(self) -> str:
        own, *peers = (f"{name} {_spread(values)}" for name, values in self.samples.items())
        bound = f"{'≥' if self.more_is_better else '≤'} {self.target:g}"
        verdict = "yes" if self.is_met else "**no**"
        cells = f"{self.work} ({self.unit})", own, "; ".join(peers), f"{self.ratio:.3g}", bound
        return f"| {' | '.join(cells)} | {verdict} |"


HEADING = "| Work | Measured | Beside | Ratio | Target | Met |\n|---|---|---|---|---|---|"


def show(part: Callable[[Path], Iterator[Row]], folder: Path) -> None:
    for row in part(folder):
        print(row.as_markdown(), flush=True)


def sized[T](full: T, small: T) -> T:
    return small if SMALL in os.environ else full


def in_turns(rounds: int, takers: Mapping[str, Callable[[], float]], warm_up: int = 1) -> Samples:
    """One sample of each in every round, so that a drift in the machine's speed hits all alike."""
    samples: Samples = {name: [] for name in takers}
    for _ in range(warm_up + sized(rounds, 1)):
        for name, take in takers.items():
            samples[name].append(take())
    return {name: values[warm_up:] for name, values in samples.items()}


def timed(work: Callable[[], object]) -> Callable[[], float]:
    """In milliseconds."""

    def take() -> float:
        began = time.perf_counter()
        work()
        return 1000 * (time.perf_counter() - began)

    return take


def _spread(values: list[float]) -> str:
    low, middle, high = min(values), statistics.median(values), max(values)
    digits = 0 if middle >= 100 else 1
    return f"{middle:,.{digits}f}" + f" ({low:,.{digits}f} to {high:,.{digits}f})" * (low < high)
