"""What was written against a release, or saved by it, keeps working. record.py makes each folder here."""

import json
from pathlib import Path

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/signatures.json"))


def read_json(path):
    return json.loads(path.read_text("utf-8"))


def entries(file):
    """(release, key) for each entry of that file in each release."""
    return [(release, key) for release in RELEASES for key in read_json(release / file)]


def label(value):
    """For pytest's ids."""
    return value.name if isinstance(value, Path) else None
