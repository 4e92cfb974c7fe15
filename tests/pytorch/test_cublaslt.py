"""The cuBLASLt backend, against the real header and, on any GPU, against the stand-in library.

A process chooses its cuBLASLt once, so each test on the GPU starts its own.
"""

import importlib.util
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import turnout
from tests import stand_in
from tests.pytorch.checks import assert_close
from turnout import _cards
from turnout.torch import batched_gemm, experts, grouped_gemm

ROOT = Path(__file__).parents[2]
ABI = ROOT / "src/cuda/lt/abi.h"
CALLS_OF_THE_TRIAL = 10  # Of each of the two grouped paths.
ALL_PATHS = _cards.GROUPED | _cards.GROUPED_MXFP8 | _cards.BATCHED_MXFP8

# Two function types are the same to a caller if each argument and the result are passed alike.
SAME_CALL = """
template <class A, class B> constexpr bool alike = sizeof(A) == sizeof(B) &&
    std::is_pointer_v<A> == std::is_pointer_v<B> && !std::is_floating_point_v<A> && !std::is_class_v<A>;
template <class R, class... A, class S, class... B>
constexpr bool same_call(R (*)(A...), S (*)(B...)) { return alike<R, S> && (alike<A, B> && ...); }
"""


def test_our_declarations_are_those_of_the_real_header():
    folders = getattr(importlib.util.find_spec("nvidia"), "submodule_search_locations", [])
    headers = [path for folder in folders for path in Path(folder).glob("cu13/include/cublasLt.h")]
    if not ABI.exists() or not headers or "DESC_ALPHA_BATCH_STRIDE" not in headers[0].read_text():
        pytest.skip("needs the source, and NVIDIA's wheel of cuBLAS 13.3 or later")
    constants = re.findall(r"(CUBLAS\w+) =", ABI.read_text())
    functions = re.findall(r"TURNOUT_FIND\((\w+), (?:true|false)", ABI.with_name("library.h").read_text())
    assert len(constants) > 30
    assert len(functions) > 10
    claims = [
        *(f"int(lt::{name}) == int(::{name})" for name in constants),
        *(f"same_call(cublasLt{name}, (lt::signature::{name}*) nullptr)" for name in functions),
        "sizeof(lt::Algorithm) == sizeof(cublasLtMatmulAlgo_t)",
        "sizeof(lt::HeuristicResult) == sizeof(cublasLtMatmulHeuristicResult_t)",
        "offsetof(lt::HeuristicResult, state) == offsetof(cublasLtMatmulHeuristicResult_t, state)",
    ]
    source = [
        f'#include <type_traits>\n#include <cublasLt.h>\n#include "{ABI}"',
        "namespace lt = turnout::cuda::lt;",
        SAME_CALL,
        *(f"static_assert({claim});" for claim in claims),
    ]
    # The wheels' headers include some that only come with the compiler.
    folders = [f"-I{headers[0].parent}", "-I/usr/local/cuda/include"]
    command = ["c++", "-std=c++20", "-fsyntax-only", *folders, "-x", "c++", "-"]
    result = subprocess.run(command, input="\n".join(source), capture_output=True, text=True, check=False)
    if re.search(r"crt/\w+\.h: No such file", result.stderr):
        pytest.skip("needs the CUDA compiler's headers")
    assert result.returncode == 0, result.stderr


def with_the_stand_in(*arguments, fault=""):
    if not torch.cuda.is_available() or not stand_in.LIBRARY.exists():
        pytest.skip("needs a GPU, and a build with TURNOUT_TESTS")
    result = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=stand_in.environment(fault),
        capture_output=True,
        text=True,
        check=False,
        timeout=900,
    )
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-3000:]
    assert "cuBLASLt's stand-in:" not in result.stdout, "a product broke a rule"
    return result.stdout


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("file", "chosen"),
    [
        ("test_grouped_gemm.py", "not 2_to_the_31 and not compile"),
        ("test_experts.py", "not compile"),
        ("test_recipes.py", "not compile and not -fp8"),
        ("test_strided_batched_gemm.py", "native"),
    ],
)
def test_the_products_and_layers_pass_their_tests(file, chosen):
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only on Hopper do these tests leave the choice of backend to the library")
    options = ["-p", "tests.stand_in", "-p", "no:cacheprovider", "-qs", "--tb=short", "-m", "gpu"]
    output = with_the_stand_in(
        "-m", "pytest", *options, "-k", f"hopper and {chosen}", f"tests/pytorch/{file}"
    )
    halves, mxfp8 = map(int, re.search(r"grouped calls: (\d+), (\d+)", output).groups())
    assert (halves > CALLS_OF_THE_TRIAL) == ("batched" not in file)
    assert (mxfp8 > CALLS_OF_THE_TRIAL) == ("recipes" in file)


def multiply_and_compare(recipe=None):
    sizes = torch.tensor([200, 0, 1, 119], device="cuda")
    x, w = (torch.randint(-2, 3, shape, device="cuda").bfloat16() for shape in ((320, 64), (4, 64, 96)))
    w.requires_grad_()
    out = grouped_gemm(x, w, sizes, recipe=recipe)
    want = torch.cat([rows.double() @ w[g].double() for g, rows in enumerate(x.split(sizes.tolist()))])
    assert_close(out, want)
    assert_close(*(torch.autograd.grad(y.sum(), w)[0].to(y.dtype) for y in (out, want)), roundings=2)


def first_use(passed, reason):
    """Runs in a process of its own."""
    x = torch.ones(320, 64, device="cuda", dtype=torch.bfloat16)
    w, sizes = x.new_ones(2, 64, 64), torch.tensor([300, 20], device="cuda")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = grouped_gemm(x, w, sizes)
        assert stand_in.grouped_calls() == (0, 0)
        graph.replay()
        assert (captured == 64).all()
        assert _cards.verify(0)[:2] == (ALL_PATHS, passed)
        before = stand_in.grouped_calls()
        multiply_and_compare()
        multiply_and_compare("mxfp8")
        assert (batched_gemm(x.view(160, 2, 64), w, recipe="mxfp8") == 64).all()
        ids = torch.zeros(320, 1, dtype=torch.int32, device="cuda")
        for recipe in (None, "mxfp8"):  # All six products of a layer.
            leaves = [leaf.clone().requires_grad_() for leaf in (x, w, w[:, :32])]
            experts(leaves[0], ids, x[:, :1], *leaves[1:], recipe=recipe).backward(x)
        after = stand_in.grouped_calls()
        experts(x, ids, x[:, :1], w, w[:, :32], batch_invariant=True)
        turnout.force_portable()
        multiply_and_compare()
    assert [b - a for a, b in zip(before, after, strict=True)] == ([8, 8] if passed == ALL_PATHS else [0, 0])
    assert stand_in.grouped_calls() == after
    said = [str(warning.message) for warning in caught if "cuBLASLt" in str(warning.message)]
    assert [reason in text for text in said] == ([True] if reason else []), said


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fault", "passed", "reason"),
    [
        ("", ALL_PATHS, ""),
        ("empty_groups", _cards.BATCHED_MXFP8, "in a wgrad"),
        ("last_row", 0, "results differ from those of turnout's kernels"),
        ("no_kernel", 0, "has no kernel"),
        ("old", _cards.BATCHED_MXFP8, "13.3 or later, got 13.2. Run `pip install --upgrade nvidia-cublas`"),
    ],
)
def test_a_library_earns_its_place_or_gets_one_warning(fault, passed, reason):
    call = f"from tests.pytorch.test_cublaslt import first_use; first_use({passed}, {reason!r})"
    with_the_stand_in("-c", call, fault=fault)


@pytest.mark.gpu
def test_a_library_that_lacked_memory_earns_its_place_later():
    program = """if True:
        import os, time
        from turnout._cards import verify
        assert verify(0).passed == 0 and "It will try again" in verify(0).warning
        del os.environ["STAND_IN_FAULT"]
        time.sleep(1.1)
        print(*verify(0))
    """
    assert with_the_stand_in("-c", program, fault="no_memory").split() == 2 * [str(ALL_PATHS)]


@pytest.mark.gpu
def test_jax_holds_the_trial_while_it_lowers():
    pytest.importorskip("jax")
    program = """if True:
        import os; os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        import jax, jax.numpy as jnp
        from tests import stand_in
        from turnout.jax import grouped_gemm
        x, w = jnp.ones((320, 64), jnp.bfloat16), jnp.ones((2, 64, 64), jnp.bfloat16)
        assert (jax.jit(grouped_gemm)(x, w, jnp.array([300, 20])) == 64).all()
        print(jax.default_backend(), stand_in.grouped_calls()[0])
    """
    platform, calls = with_the_stand_in("-c", program).split()
    if platform != "gpu":
        pytest.skip("JAX does not see the GPU")
    assert int(calls) > CALLS_OF_THE_TRIAL
