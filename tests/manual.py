"""The pages of the manual, and their Python examples."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = {
    str(page.relative_to(ROOT)): page.read_text("utf-8")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


def examples(framework):
    """One program for each page that has any. A page's examples are JAX's from the first that imports it."""
    programs = {}
    for name, text in PAGES.items():
        code = "\n".join(re.findall(r"(?s)```python\n(.*?)```", text))
        for_torch, start, for_jax = code.partition("import jax\n")
        found = (
            {"megatron": code} if "from megatron" in code else {"torch": for_torch, "jax": start + for_jax}
        )
        if program := found.get(framework, "").strip():
            programs[name] = program
    return programs
