"""A run's figures: tables and thresholds, as text and as JSON."""

import dataclasses
import json
import os
import shutil
import statistics
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

_LABEL_WIDTH = 34
_NARROWEST_COLUMN = 8


def _format(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.1f}" if abs(value) >= 10 else f"{value:.3f}"


@dataclass
class Plot:
    """Which columns to draw, ours first. For "lines" the row labels are numbers and the axes logarithmic."""

    kind: Literal["bars", "lines"]
    columns: list[str]
    y_label: str
    x_label: str = ""


@dataclass
class Table:
    """Rows of figures under one title. None stands for a contender that could not run."""

    suite: str
    title: str
    columns: list[str]
    plot: Plot | None = None
    rows: dict[str, list[float | None]] = field(default_factory=dict)

    def add(self, label: str, *values: float | None) -> None:
        """Append a row, with one value for each column, and print it at once."""
        self.rows[label] = list(values)
        print(self.format_row(label), flush=True)

    def column(self, name: str) -> list[float]:
        """The figures that a column has."""
        index = self.columns.index(name)
        return [value for row in self.rows.values() if (value := row[index]) is not None]

    def geometric_mean(self, name: str) -> float:
        return statistics.geometric_mean(self.column(name))

    def format_header(self) -> str:
        return f"\n{self.title}\n{self._line('', self.columns)}"

    def format_row(self, label: str) -> str:
        return self._line(label, [_format(value) for value in self.rows[label]])

    def _line(self, label: str, cells: list[str]) -> str:
        widths = (max(len(name), _NARROWEST_COLUMN) + 2 for name in self.columns)
        return label.ljust(_LABEL_WIDTH) + "".join(c.rjust(w) for c, w in zip(cells, widths, strict=True))


@dataclass
class Threshold:
    """A ratio to a baseline of the same run, and the bound that `--check` holds it to."""

    suite: str
    name: str
    value: float
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool:
        high_enough = self.at_least is None or self.value >= self.at_least
        return high_enough and (self.at_most is None or self.value <= self.at_most)

    def __str__(self) -> str:
        bound = f"at most {self.at_most}" if self.at_least is None else f"at least {self.at_least}"
        return f"{'ok  ' if self.met else 'MISS'} {self.suite}: {self.name}: {self.value:.3f} ({bound})"


@dataclass
class Report:
    """Everything that one run measured, and on what."""

    machine: dict[str, str]
    tables: list[Table] = field(default_factory=list)
    thresholds: list[Threshold] = field(default_factory=list)
    failures: dict[str, str] = field(
        default_factory=dict
    )  # Suites that gave a wrong result or did not finish.

    def save(self, path: Path) -> None:
        """A file that is there already stays whole until the new one is."""
        text = json.dumps(dataclasses.asdict(self), indent=1, ensure_ascii=False) + "\n"
        if path.exists() and not path.is_file():  # Such as /dev/stdout.
            path.write_text(text, encoding="utf-8")
            return
        path = path.resolve()
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            new = Path(folder, path.name)
            with new.open("w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            if path.exists():
                shutil.copymode(path, new)
            new.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Report":
        try:
            saved = json.loads(path.read_text(encoding="utf-8"))
            tables = [Table(**t | {"plot": t["plot"] and Plot(**t["plot"])}) for t in saved["tables"]]
            return cls(
                saved["machine"], tables, [Threshold(**t) for t in saved["thresholds"]], saved["failures"]
            )
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} was not written by turnout bench --json ({error!r})") from error

    def only(self, suites: list[str]) -> "Report":
        """The part that belongs to these suites."""
        present = {table.suite for table in self.tables} | set(self.failures)
        if missing := [name for name in suites if name not in present]:
            raise ValueError(f"the results have no suite {missing[0]!r}, only {', '.join(sorted(present))}")
        return Report(
            self.machine,
            [table for table in self.tables if table.suite in suites],
            [threshold for threshold in self.thresholds if threshold.suite in suites],
            {name: reason for name, reason in self.failures.items() if name in suites},
        )

    def format_machine(self) -> str:
        return ", ".join(f"{name} {value}" for name, value in self.machine.items())

    def format_tables(self) -> str:
        return "\n".join("\n".join([t.format_header(), *map(t.format_row, t.rows)]) for t in self.tables)
