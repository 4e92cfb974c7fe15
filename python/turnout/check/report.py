"""The one file that a user sends us: what `turnout check` and `turnout bench` found, and on what."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from turnout.bench.report import Report


@dataclass
class UserReport(Report):
    """Each command replaces its own part. `turnout bench --load` reads the file too."""

    info: dict[str, list[str]] = field(default_factory=dict)
    """The lines of `turnout info`, as each command saw them."""
    checks: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def open(cls, path: Path) -> "UserReport":
        """An empty report if there is no file. Any other kind of file is refused, so that it is not lost."""
        if not path.is_file() or path.stat().st_size == 0:
            return cls({})
        try:
            saved = json.loads(path.read_bytes())
            return cls(**vars(Report.load(path)), info=dict(saved["info"]), checks=list(saved["checks"]))
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} exists and is not a report, so it is left as it is") from error

    def set_info(self, command: str, lines: list[str]) -> None:
        """Without the package's folder, which may name the user."""
        self.info[command] = [line for line in lines if not line.startswith("package: ")]

    def set_benchmarks(self, measured: Report) -> None:
        vars(self).update(vars(measured))
