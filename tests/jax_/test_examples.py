import importlib
import re
import sys

import pytest

from tests.manual import ROOT, examples

EXAMPLES = examples("jax")


@pytest.mark.parametrize("page", EXAMPLES)
def test_the_manual_runs(cpu, page):
    exec(EXAMPLES[page], {})


def test_the_flax_model_learns(cpu, tmp_path, monkeypatch, capsys):
    pytest.importorskip("flax")
    (text := tmp_path / "text.txt").write_text("a turnout sends a train onto its track. " * 50)
    monkeypatch.setattr(sys, "argv", ["flax_moe.py", str(text), "--steps", "20"])
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = importlib.import_module("flax_moe")
    monkeypatch.setattr(example, "LAYERS", 1)
    monkeypatch.setattr(example, "SEQUENCES", 2)
    example.main()
    first, held_out = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert held_out < first / 2
