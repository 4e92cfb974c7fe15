"""Small calls that together launch every kernel, in every variant that it chooses at run time.

Each takes a device and checks its results. A change to how a kernel is chosen may need a new call here:
test_kernel_coverage.py says which kernels none of them reaches.
"""

import contextlib
import functools
import itertools
from dataclasses import replace

import torch

from tests.pytorch.checks import FLOAT_TYPES, assert_close
from tests.pytorch.contract.problem import Case, limited, place
from tests.pytorch.contract.quant import SCHEMES
from tests.pytorch.contract.table import OPERATIONS
from tests.pytorch.experts_reference import differentiate, random_layer
from tests.pytorch.quant_reference import assert_same, uneven
from tests.pytorch.quantized_reference import (
    FORMATS,
    WEIGHT_FORMATS,
    exact,
    grouped_product,
    quantize_weight,
    relative_error,
)
from turnout import _C
from turnout.torch import experts, grouped_gemm, quantize, ragged_gather, sorted_experts, split_quantize
from turnout.torch._operands import quantized_fields

HALVES = [torch.bfloat16, torch.float16]
INDEX_TYPES = [torch.int32, torch.int64]


@contextlib.contextmanager
def filled_with_nan(wanted):
    """For calls whose results TMA writes, as Hopper's scaled products and cuBLASLt do in 16 bits.

    initcheck does not see those writes, so there the results' checks look for what was left unwritten.
    """
    was_on = torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_algorithms(wanted or was_on, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(was_on, warn_only=True)


def on_hopper(device):
    return device.type == "cuda" and "hopper" in _C.info().partition("cuda runtime")[2]


def stores_by_tma(operation, case, device):
    if "batched" in operation.name:
        return case.dtype != torch.float32
    if not (operation.is_product and on_hopper(device)):
        return False
    arguments = operation.arguments(case)
    scaled = ("fp8", "nvfp4") if "w_gate" in arguments else "fp8"
    return arguments.get("format", "").startswith(scaled) or arguments.get("recipe", "").startswith("fp8")


def check(name, device, *, options=None, **shape):
    operation, case = OPERATIONS[name], Case(options=options or {}, **shape)
    with filled_with_nan(stores_by_tma(operation, case, device)):
        operation.check(case, device)


def routers(device):
    """Each size of the register kernel's tile with each of its paths, and then the general kernel."""
    shapes = [(64, 4), (128, 8), (256, 8), (200, 17), (512, 10), (1000, 20), (40, 33), (1100, 3)]
    for (count, k), dtype in zip(shapes, itertools.cycle(FLOAT_TYPES)):
        run = functools.partial(check, device=device, tokens=70, experts=count, k=k, dtype=dtype)
        run("route", options={"score": "softmax_topk", "bias": False})
        run("route", options={"score": "sigmoid"})
        run("route", options={"score": "softmax", "normalize": False}, tokens=5)
        run("fused_compute_score_for_moe_aux_loss")
        run("balance_loss", options={"total": False})
    for name in (
        "route",
        "route-given",
        "fused_topk_with_score_function",
        "balance_loss",
        "z_loss",
        "update_bias",
    ):
        check(name, device, tokens=300, experts=61)
    for dtype in FLOAT_TYPES:
        check("fused_moe_aux_loss", device, dtype=dtype)


def plans(device):
    """In one block and in several."""
    for index_dtype, layout, tokens in itertools.product(INDEX_TYPES, ["packed", "padded"], [37, 3000]):
        check("plan", device, tokens=tokens, k=4, index_dtype=index_dtype, layouts=(layout,))


def rows(device):
    """By vectors and by elements, and for copies in words of each size."""
    for dtype in FLOAT_TYPES:
        for name, width in itertools.product(
            ["dispatch", "combine", "ragged_gather", "ragged_gather_reduce"], [64, 43]
        ):
            check(name, device, width=width, dtype=dtype)
        check("combine", device, tokens=8500, width=264, k=1, dtype=dtype)
    for width in (64, 12, 6, 43):
        check("ragged_gather", device, width=width, options={"weighted": False})
    check("ragged_gather", device, tokens=3000, width=8, k=4)
    x, indices = torch.randint(256, (9, 43), dtype=torch.uint8), torch.randint(9, (40,))
    start, end = torch.tensor([3, 30]).to(device)
    part = ragged_gather(x.to(device), indices.to(device), start, end, zero_fill=False)[3:30]
    assert torch.equal(part.cpu(), x[indices[3:30]])


def quantizers(device):
    for scheme, dtype in itertools.product(SCHEMES, FLOAT_TYPES):
        for tokens, width in ((144, 160), (37, 131)):
            check("quantize", device, tokens=tokens, width=width, dtype=dtype, options={"scheme": scheme})
    for scheme in SCHEMES:
        check("split_quantize", device, tokens=300, width=160, options={"scheme": scheme})
    for splits in (5, 300):
        check("split_quantize", device, experts=splits, options={"sizes_on_device": False})

    for options, dtype, width in itertools.product(WEIGHT_FORMATS.values(), FLOAT_TYPES, [160, 131]):
        x = uneven(37, width, dtype=dtype)
        got, want = quantize(x.to(device), **options), quantize(x, **options)
        assert_same(got, want)
        assert torch.equal(got.dequantize().cpu(), want.dequantize())

    x = uneven(150, 160)
    options = {"columnwise": True, "rht": True, "seed": 7}
    for convert in (
        lambda x: quantize(x, "nvfp4", **options).swizzle(),
        lambda x: quantize(x.view(3, 50, 160), "nvfp4", batch_dim=0, **options),
        lambda x: split_quantize(x, [20, 0, 101], "nvfp4", swizzle=True, **options).unswizzle(),
    ):
        got, want = convert(x.to(device)), convert(x)
        assert_same(got, want)
        torch.testing.assert_close(got.dequantize(columnwise=True).cpu(), want.dequantize(columnwise=True))


def narrow_tiles(device):
    """Every type, order of the weights and epilogue, aligned and not."""
    for dtype, out_in, name in itertools.product(FLOAT_TYPES, [False, True], ["grouped_gemm", "experts"]):
        check(name, device, dtype=dtype, width=72, inner=136, options={"out_in": out_in})
    for dtype, name in itertools.product(FLOAT_TYPES, ["grouped_gemm", "experts"]):
        check(name, device, dtype=dtype, width=43, inner=21, layouts=("shifted", "packed", "stepped"))


def wide_tiles(device):
    """Alone and in clusters, with rows that the loader gathers and with rows that are copied first."""
    variants = [
        {"gates": "first", "out_in": True},
        {"gates": "pair", "bias": False},
        {"gates": "interleaved", "activation": "swiglu_oai", "weight_inputs": True},
        {"activation": "relu2", "out_in": True},
    ]
    for sms, dtype in zip((1, 4), HALVES, strict=True):
        with limited(sms=sms):
            run = functools.partial(check, device=device, dtype=dtype, experts=3, width=264)
            for options in variants:
                run("experts", tokens=300, k=2, inner=136, options=options)
            run("experts", tokens=150, k=2, inner=904)
            for options in ({}, {"out_in": True, "out_dtype": torch.float32}):
                run("grouped_gemm", tokens=900, inner=520, options=options)


def accumulated_gradients(device):
    operation = OPERATIONS["grouped_gemm"]
    for sms, out_in in ((None, False), (4, True)):
        case = Case(tokens=300, width=136, inner=264, experts=3, options={"out_in": out_in})
        arguments = operation.arguments(case)
        want = operation.expected(case, arguments)["grad_w"] + arguments["w"]
        given = place(arguments | {"main_grad": arguments["w"].float()}, device)
        grad_out = given.pop("grad_out")
        given["w"].requires_grad_()
        with limited(sms=sms):
            operation.call(**given).backward(grad_out)
        operation.compare(case, {"main_grad": given["main_grad"]}, {"main_grad": want})


def quantized_operands(device):
    """Few rows take low tiles. More take Hopper's large ones, or elsewhere get dequantized weights."""
    for format, (tokens, width) in itertools.product(FORMATS, [(3, 256), (20, 131), (90, 256), (600, 256)]):
        run = functools.partial(check, device=device, tokens=tokens, width=width, inner=136, experts=2, k=1)
        run("grouped_gemm-weight", options={"format": format})
        run("experts-weights", options={"format": format, "gates": "pair" if tokens == 90 else "first"})
    for format in FORMATS:  # Both products in one launch, with several tiles and steps to a block.
        with limited(sms=2):
            check(
                "experts-weights", device, width=544, inner=288, options={"format": format, "gates": "first"}
            )
    for format, dtype, tokens in itertools.product(
        ["mxfp4", "fp8 128x128"], HALVES, [1, 40]
    ):  # Unsorted, and tall.
        layer = random_layer(device, dtype, tokens=tokens, n=288, experts=4, bias=True)
        want = experts(**layer).double()
        for name in ("w_up", "w_down"):
            layer[name] = quantize_weight(layer[name], **FORMATS[format])
        assert relative_error(experts(**layer), want) < 0.4
    for format, tokens in itertools.product(FORMATS, [13, 22, 30, 75]):  # The packed kernels' other heights.
        check(
            "grouped_gemm-weight",
            device,
            tokens=tokens,
            width=256,
            experts=1,
            outsiders=False,
            options={"format": format},
        )
    layer = random_layer(device, tokens=2)  # The recipe only rounds so few rows, which every card can.
    layer |= {name: quantize_weight(layer[name], **FORMATS["fp8 128x128"]) for name in ("w_up", "w_down")}
    assert relative_error(experts(**layer, recipe="fp8_block"), experts(**layer).double()) < 0.1
    for options, dtype, rows in itertools.product(WEIGHT_FORMATS.values(), HALVES, [5, 90]):
        w = quantize_weight(torch.randn(2, 640, 136, device=device).to(dtype), **options)
        x, sizes = torch.randn(2 * rows, 640, device=device).to(dtype).requires_grad_(), [rows, rows]
        out = grouped_gemm(x, w, torch.tensor(sizes, device=device))
        assert_close(out, grouped_product(x.double(), exact(w), sizes), roundings=2)
        grad_x = torch.autograd.grad(out, x, out)[0]
        assert_close(grad_x, grouped_product(out.double(), exact(w).mT, sizes), roundings=2)
    for format, dtype in zip(FORMATS, itertools.cycle(FLOAT_TYPES)):
        check("grouped_gemm-splits", device, width=136, options={"format": format})
        check("grouped_gemm-splits", device, width=43, dtype=dtype, options={"format": format})
        check("experts-weights", device, dtype=dtype, options={"format": format})


def two_quantized_operands(device):
    """Each pair of FP8 types. As only C can, the call leaves out the groups' sizes, which are the splits'."""
    sizes = [150, 0, 21]
    x, w = uneven(sum(sizes), 272), uneven(len(sizes), 272, 144)
    for left, right in itertools.product(["fp8", "fp8_e5m2 1x128"], ["fp8 128x128", "fp8_e5m2 1x128"]):
        rows = split_quantize(x.to(device), sizes, **FORMATS[left])
        weight = quantize_weight(w.to(device), **FORMATS[right])
        fields = {"out": x.new_full((len(x), 144), torch.nan, device=device)}
        for part in (*quantized_fields("x", rows), *quantized_fields("w", weight)):
            fields |= part
        _C.grouped_gemm(**fields)
        assert_close(fields["out"], grouped_product(exact(rows).cpu(), exact(weight).cpu(), sizes), fp8=True)


def recipes(device):
    entries = {
        "mxfp8": ["grouped_gemm-recipe", "experts-recipe"],
        "nvfp4": ["grouped_gemm-recipe", "experts-nvfp4"],
        "fp8": ["grouped_gemm-fp8", "experts-recipe"],
        "fp8_block": ["grouped_gemm-fp8", "experts-recipe"],
    }
    for recipe, names in entries.items():
        for name, dtype in itertools.product(names, FLOAT_TYPES):
            options = {"recipe": recipe, "out_in": dtype == torch.bfloat16, "gates": "pair"}
            check(name, device, width=144, inner=48, dtype=dtype, options=options)
        check(names[0], device, width=43, inner=21, options={"recipe": recipe})
        with limited(sms=4):
            check(names[0], device, tokens=700, width=272, inner=272, experts=2, options={"recipe": recipe})


def fused_fp8(device):
    """Both types of gradient, with the epilogues in the products and, at a width of 80, as passes.

    The gradient of `b_up` takes a pass of its own at any width.
    """
    layers = (("fp8_block", 128), ("fp8_block_hybrid", 128), ("fp8_block", 80))
    for (recipe, n), frozen in itertools.product(layers, [(), ("b_up",)]):
        layer = random_layer(device, tokens=300, d=144, n=n, experts=2, bias=True)
        with filled_with_nan(True), limited(sms=4):
            got = differentiate(experts, layer, layer["x"], frozen=frozen, recipe=recipe)
        want = differentiate(experts, layer, layer["x"], frozen=frozen)
        assert all(relative_error(got[name], want[name]) < 0.15 for name in want)
    # Hopper quantizes large weights beside their product. It cannot know that most slots are dropped.
    layer = random_layer(device, tokens=512, d=4096, n=1024, experts=2)
    layer["ids"][4:] = -1
    run = functools.partial(differentiate, experts, layer, layer["x"], frozen=("w_up", "w_down"))
    assert relative_error(run(recipe="fp8_block")["x"], run()["x"]) < 0.15
    # Few rows are rounded as they are loaded, or in a step of their own where no kernel does that.
    layer = random_layer(device, tokens=3, d=256, n=128, experts=2)
    layer |= {name: quantize_weight(layer[name], **FORMATS["fp8 128x128"]) for name in ("w_up", "w_down")}
    with torch.no_grad(), filled_with_nan(True):
        assert relative_error(experts(**layer, recipe="fp8_block"), experts(**layer)) < 0.15


def sorted_rows(device):
    """Results that are weighted in the product, and with FP8 in a pass of its own."""
    check("experts-mapped", device, tokens=100)
    for dtype in FLOAT_TYPES:
        check("sorted_experts", device, dtype=dtype, options={"row_weights": True, "weight_inputs": False})
        layer = random_layer(device, tokens=40, d=64, n=32, experts=1, k=1, dtype=dtype)
        x, ids, weights = (layer.pop(name) for name in ("x", "ids", "weights"))
        sizes = torch.tensor([len(x)]).to(device)
        with filled_with_nan(True):
            got = sorted_experts(x, sizes, **layer, row_weights=weights[:, 0], recipe="fp8_block")
            assert torch.equal(got, experts(x, torch.zeros_like(ids), weights, **layer, recipe="fp8_block"))


def adapters(device):
    """Both thin products in one pass and in turn, and a term of one step and of two, in both tile sizes."""
    for dtype, rank in itertools.product(FLOAT_TYPES, [3, 80]):
        check(
            "experts-lora",
            device,
            tokens=150,
            width=520,
            inner=264,
            experts=3,
            dtype=dtype,
            options={"rank": rank},
        )
    check("experts-lora", device, tokens=150, k=2, experts=2, inner=904)  # That pass leaves a sorted copy.
    for options in ({"gates": "interleaved", "rank": 24}, {"activation": "gelu", "weight_inputs": True}):
        with limited(sms=4):
            check("experts-lora", device, tokens=400, width=264, inner=136, experts=2, options=options)


def batches(device):
    """The passes around cuBLASLt, and MXFP8 with few rows and with many."""
    for width, dtype in itertools.product((72, 0), (torch.float32, torch.bfloat16)):
        check("batched_gemm", device, width=width, dtype=dtype, options={"bias_dtype": torch.float32})
        check("strided_batched_gemm", device, width=width, inner=43, dtype=dtype)
    for tokens, batch_dim in itertools.product([37, 150], [-2, 0]):
        check(
            "batched_gemm-recipe",
            device,
            tokens=tokens,
            width=72,
            experts=2,
            options={"batch_dim": batch_dim},
        )


def corrupt(operations, device, sm_limits):
    """Bad sizes, ranges and indices on the device. Every case with outsiders has bad ids already."""
    case = Case(tokens=400, width=136, inner=264, experts=3)
    for operation, sms, index_dtype in itertools.product(operations, sm_limits, INDEX_TYPES):
        with limited(sms=sms), filled_with_nan(stores_by_tma(operation, case, device)):
            operation.check_corrupt(
                replace(case, index_dtype=index_dtype), device, refused=device.type == "cpu"
            )


def corrupt_indices(device):
    corrupt(
        [operation for operation in OPERATIONS.values() if operation.corrupt and not operation.is_product],
        device,
        [None],
    )


def corrupt_groups(device):
    corrupt(
        [operation for operation in OPERATIONS.values() if operation.corrupt and operation.is_product],
        device,
        [None, 4],
    )


def corrupt_offsets(device):
    """A group offset that leaves no local group, and a split that ends past its tensor. The CPU raises."""
    operation = OPERATIONS["grouped_gemm"]
    case = Case(index_dtype=torch.int64, outsiders=False)
    arguments = operation.arguments(case)
    splits = split_quantize(uneven(300, 64, device=device), [100, 200], "nvfp4", columnwise=True)
    want = splits.dequantize(columnwise=True).cpu()
    if device.type == "cpu":
        return
    for offset in (-(2**62), 2**62):
        got = operation.run(place(arguments | {"group_offset": torch.tensor(offset)}, device))
        assert not any(result.cpu().any() for result in got.values())
    splits.offsets[0, 2] = 2**31 - 1
    assert torch.equal(splits.dequantize(columnwise=True).cpu(), want)


# Only products have other kernels on Hopper.
PRODUCTS = [
    narrow_tiles,
    wide_tiles,
    accumulated_gradients,
    quantized_operands,
    two_quantized_operands,
    recipes,
    fused_fp8,
    sorted_rows,
    adapters,
    batches,
    corrupt_groups,
    corrupt_offsets,
]
OTHERS = [routers, plans, rows, quantizers, corrupt_indices]
