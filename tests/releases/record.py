"""Records the installed turnout as a release, in a new folder: `python -m tests.releases.record NAME`."""

import argparse
import json
import pickle
import shutil
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import torch

import turnout.jax
import turnout.torch
from tests.releases import HERE, c_programs, modules, signatures, tensors
from turnout.bench.runner import new_report, run_suite


def write_json(path, entries):
    """One entry on each line."""
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


def record_tensors(release):
    folder = release / "tensors"
    folder.mkdir()
    in_torch = tensors.samples(turnout.torch, lambda x, kind: torch.tensor(x, dtype=getattr(torch, kind)))
    in_jax = tensors.samples(turnout.jax, jnp.asarray)
    turnout.torch.save_quantized(in_torch, folder / "torch.safetensors")
    turnout.jax.save_quantized(in_jax, folder / "jax.safetensors")
    torch.save(in_torch, folder / "torch.pt")
    (folder / "torch.pickle").write_bytes(pickle.dumps(in_torch))
    (folder / "jax.pickle").write_bytes(pickle.dumps(in_jax))
    write_json(release / "tensors.json", {name: tensors.describe(q) for name, q in in_torch.items()})
    leaves = {name: jax.tree.leaves_with_path(q) for name, q in in_jax.items()}
    paths = {name: [jax.tree_util.keystr(path) for path, _ in found] for name, found in leaves.items()}
    write_json(release / "leaves.json", paths)


def record_modules(release):
    folder = release / "modules"
    folder.mkdir()
    settings, steps = {}, {}
    for name, make in modules.MODULES.items():
        module = make()
        with torch.no_grad():  # Biases start as zeros, which would not show if they were lost.
            for key, value in module.state_dict().items():
                if "bias" in key:
                    value.normal_(std=0.1)
        settings[name] = modules.settings(module)
        torch.save(module, folder / f"{name}.whole.pt")
        torch.save(module.state_dict(), folder / f"{name}.state.pt")
        restored = make()  # Quantized weights are saved as their values, so this one may differ a little.
        restored.load_state_dict(module.state_dict())
        steps[name] = {"state": modules.step(restored), "whole": modules.step(module)}
    torch.save(steps, folder / "steps.pt")
    write_json(release / "modules.json", settings)
    torch.save(
        {name: (o, modules.use(o)) for name, o in modules.te_objects().items()}, folder / "te_objects.pt"
    )


def record_c(release):
    shutil.copytree(c_programs.HEADERS / "turnout", release / "include" / "turnout")
    with tempfile.TemporaryDirectory() as scratch:
        for source in c_programs.PROGRAMS.glob("*.c"):
            printed = c_programs.run(source.read_text("utf-8"), release / "include", Path(scratch))
            (release / f"{source.stem}.out").write_text(printed, "utf-8")


def record_benchmarks(release):
    """Two suites at tiny sizes, one for each kind of plot. The figures mean nothing."""
    report = new_report()
    for suite in ("layers", "sweep"):
        run_suite(suite, report, tiny=True)
    report.save(release / "bench.json")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="of the release; a folder that exists is never overwritten")
    release = HERE / parser.parse_args().name
    if release.exists():
        parser.error(f"{release} exists")
    jax.config.update("jax_platforms", "cpu")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        for record in (record_c, record_tensors, record_modules, record_benchmarks):
            record(Path(scratch))
        write_json(Path(scratch) / "signatures.json", signatures.record())
        shutil.copytree(scratch, release)


if __name__ == "__main__":
    main()
