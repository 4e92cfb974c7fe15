"""A separate CMake project finds the installed package and runs the whole layer from C, in both passes."""

import math
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import turnout

PACKAGE = Path(turnout.__file__).parent
installed = pytest.mark.skipif(not (PACKAGE / "include").is_dir(), reason="a build in place has no headers")


def waves(*shape):
    count = math.prod(shape)
    return np.sin(np.arange(count) ** 2 + count).reshape(shape)


def layer(x, logits, w_up, w_down):
    out = np.zeros((3, 4))
    for token, (row, scores) in enumerate(zip(x, logits, strict=True)):
        chosen = np.argsort(-scores)[:2]
        for expert in chosen:
            gate, up = np.split(row @ w_up[expert], 2)
            weight = np.exp(scores[expert]) / np.exp(scores[chosen]).sum()
            out[token] += weight * (gate / (1 + np.exp(-gate)) * up) @ w_down[expert]
    return out


def expected_results(step=1e-6):
    """The output, and the gradients of |out|^2 / 2 by central differences."""
    inputs = {"x": waves(3, 4), "logits": waves(3, 4), "w_up": waves(4, 4, 16), "w_down": waves(4, 8, 4)}
    results = {"out": layer(**inputs).ravel()}
    for name, value in inputs.items():
        steps = step * np.eye(value.size).reshape(-1, *value.shape)
        changes = [layer(**inputs | {name: value + s}) - layer(**inputs | {name: value - s}) for s in steps]
        results[f"grad_{name}"] = np.reshape(changes, (value.size, -1)) @ results["out"] / (2 * step)
    return results


@installed
def test_no_struct_ends_in_padding():
    """A field appended there would leave struct_size as it is, so no release could tell if it was set."""
    command = ["cc", "-fsyntax-only", "-Wpadded", f"-I{PACKAGE / 'include'}", "-xc", "-"]
    header = "#include <turnout/turnout.h>"
    result = subprocess.run(command, input=header, check=True, capture_output=True, text=True)
    assert not re.findall(r"turnout/\w+\.h:.*padding (?:struct )?size", result.stderr)


@installed
def test_the_example_builds_and_computes_the_layer(tmp_path):
    source = Path(__file__).parents[1] / "examples" / "c"
    strict = "-DCMAKE_C_FLAGS=-std=c99 -Wall -Wextra -Wpedantic -Werror"
    subprocess.run(
        ["cmake", "-S", source, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={PACKAGE}", strict], check=True
    )
    subprocess.run(["cmake", "--build", tmp_path], check=True)
    output = subprocess.run([tmp_path / "layer"], check=True, capture_output=True, text=True).stdout
    printed = {name: np.array(values, float) for name, *values in map(str.split, output.splitlines())}
    for name, want in expected_results().items():
        np.testing.assert_allclose(printed[name], want, rtol=1e-5, atol=1e-5, err_msg=name)
