"""The cases. Their sizes are off every tile, and they have empty groups and dropped slots."""

import dataclasses
import itertools
import random
from collections.abc import Iterator
from functools import partial
from typing import Any

from turnout._quant.formats import RECIPES
from turnout.check.framework import Arrays, Case, Floats, Framework, Integers

# Of one rounding to the type, or of a float32 sum, on each of the two devices.
ROUNDING = {"float32": 8e-6, "bfloat16": 2.0**-7, "float16": 2.0**-10}
Inputs = dict[str, Floats | Integers]
Options = dict[str, Any]

DEEPSEEK: Options = {"score": "sigmoid", "normalize": True, "num_groups": 8, "group_topk": 4, "scale": 2.5}


def _integers(low: int, high: int, rows: int, columns: int | None = None) -> Integers:
    draw = partial(random.Random(0).randrange, low, high)
    if columns is None:
        return Integers([draw() for _ in range(rows)])
    return Integers([[draw() for _ in range(columns)] for _ in range(rows)])


def _weight(*shape: int, fan_in: int, dtype: str = "bfloat16", trained: bool = True) -> Floats:
    """Scaled by a power of two that keeps results near 1."""
    return Floats(shape, dtype, 2.0 ** -(fan_in.bit_length() // 2), trained)


def _route(framework: Framework, logits: Any, k: int, **options: Any) -> Arrays:
    ids, weights, counts = framework.ops.route(logits, k, **options)
    return {"out": weights, "ids": ids, "counts": counts}


def _call(name: str, framework: Framework, **arguments: Any) -> Arrays:
    return {"out": getattr(framework.ops, name)(**arguments)}


def _router_cases() -> Iterator[Case]:
    tolerance = 2 * ROUNDING["float32"]
    routers: list[tuple[str, int, int, int, Options]] = [
        ("top-2 of 8", 2000, 8, 2, {}),
        ("top-8 of 256 in groups", 70, 256, 8, DEEPSEEK),
        ("top-33 of 1100", 70, 1100, 33, {"score": "softmax"}),
    ]
    for name, tokens, experts, k, options in routers:
        inputs = {"logits": Floats((tokens, experts), "float32"), "grad_out": Floats((tokens, k), "float32")}
        if options is DEEPSEEK:
            inputs["bias"] = Floats((experts,), "float32", 2.0**-4, trained=False)
        yield Case(f"route, {name}", partial(_route, k=k, **options), inputs, tolerance)

    loss = {"logits": Floats((300, 61), "float32"), "grad_out": Floats((), "float32")}
    yield Case("balance_loss", partial(_call, "balance_loss", k=4), loss, tolerance)
    yield Case("z_loss", partial(_call, "z_loss"), loss, tolerance)
    bias: Inputs = {"bias": Floats((61,), "float32"), "counts": _integers(0, 9, 61)}
    yield Case("update_bias", partial(_call, "update_bias", rate=0.25), bias)


def _plan(framework: Framework, ids: Any, offset: Any) -> Arrays:
    return dict(framework.ops.plan(ids, 24, expert_offset=offset)._asdict())


def _dispatch(framework: Framework, x: Any, ids: Any) -> Arrays:
    return {"out": framework.ops.dispatch(x, framework.ops.plan(ids, 8))}


def _combine(framework: Framework, rows: Any, weights: Any, ids: Any) -> Arrays:
    return {"out": framework.ops.combine(rows, framework.ops.plan(ids, 8), weights)}


def _gather_reduce(framework: Framework, x: Any, indices: Any, weights: Any) -> Arrays:
    return {"out": framework.ops.ragged_gather_reduce(x, indices, weights, indices > 30, 3)}


def _row_cases() -> Iterator[Case]:
    tolerance = ROUNDING["bfloat16"]
    yield Case("plan", _plan, {"ids": _integers(-1, 32, 3001, 4), "offset": Integers(4)})
    ids, tokens, rows = _integers(-1, 9, 301, 3), Floats((301, 520)), Floats((903, 520))
    yield Case("dispatch", _dispatch, {"x": tokens, "ids": ids, "grad_out": rows}, tolerance)
    sums: Inputs = {"rows": rows, "weights": Floats((301, 3)), "ids": ids, "grad_out": tokens}
    yield Case("combine", _combine, sums, tolerance)
    entries: Inputs = {
        "x": tokens,
        "indices": _integers(0, 301, 903),
        "weights": Floats((903,)),
    }
    in_range: Inputs = entries | {"start": Integers(17), "end": Integers(800), "grad_out": rows}
    yield Case("ragged_gather", partial(_call, "ragged_gather"), in_range, tolerance)
    yield Case("ragged_gather_reduce", _gather_reduce, entries | {"grad_out": tokens}, tolerance)


def _product(name: str, framework: Framework, scheme: Options | None = None, **arguments: Any) -> Arrays:
    """Weights come as [groups, out, in], and are quantized if there is a `scheme`."""
    for weight in arguments.keys() & {"w", "w_up", "w_down"}:
        if scheme is None:
            arguments |= {weight: framework.transposed(arguments[weight]), **framework.transposed_options}
        else:
            arguments[weight] = framework.ops.quantize(arguments[weight], batch_dim=0, **scheme).mT
    return _call(name, framework, **arguments)


_grouped_gemm = partial(_product, "grouped_gemm")
_experts = partial(_product, "experts")


def _grouped_inputs(sizes: list[int], inputs: int, outputs: int, dtype: str) -> Inputs:
    rows = sum(sizes) + 9
    return {
        "x": Floats((rows, inputs), dtype),
        "w": _weight(len(sizes), outputs, inputs, fan_in=inputs, dtype=dtype),
        "bias": Floats((len(sizes), outputs), dtype),
        "group_sizes": Integers(sizes),
        "grad_out": Floats((rows, outputs), dtype),
    }


def _layer(tokens: int, d: int, n: int, dtype: str, gated: bool = True, frozen: bool = False) -> Inputs:
    count, k, up = 6, 4, 2 * n if gated else n
    return {
        "x": Floats((tokens, d), dtype),
        "ids": _integers(-1, count - 1, tokens, k),
        "weights": Floats((tokens, k), dtype, 0.5),
        "w_up": _weight(count, up, d, fan_in=d, dtype=dtype, trained=not frozen),
        "w_down": _weight(count, d, n, fan_in=n, dtype=dtype, trained=not frozen),
        "b_up": Floats((count, up), dtype, 0.25),
        "b_down": Floats((count, d), dtype, 0.25),
        "grad_out": Floats((tokens, d), dtype),
    }


def _product_cases() -> Iterator[Case]:
    ragged = [257, 0, 63, 1, 130]
    for name, sizes, inputs, outputs, dtype in [
        ("more tiles than SMs", [2500, 0, 700, 129, 3000], 520, 1032, "bfloat16"),
        ("float16", ragged, 200, 264, "float16"),
        ("float32", ragged, 72, 136, "float32"),
        ("unaligned", ragged, 131, 43, "bfloat16"),
    ]:
        arguments = _grouped_inputs(sizes, inputs, outputs, dtype)
        yield Case(f"grouped_gemm, {name}", _grouped_gemm, arguments, ROUNDING[dtype], is_product=True)

    oai = {"activation": "swiglu_oai", "interleaved": True, "limit": 2.0}
    layers: list[tuple[str, tuple[int, int, int], str, Options]] = [
        ("more tiles than SMs", (2000, 520, 264), "bfloat16", {}),
        ("3 tokens", (3, 520, 264), "bfloat16", {}),
        ("clamped, float16", (301, 136, 72), "float16", oai),
        ("gelu, float32", (301, 72, 40), "float32", {"activation": "gelu", "weight_inputs": True}),
    ]
    for name, layer, dtype, options in layers:
        arguments = _layer(*layer, dtype, gated=options.get("activation") != "gelu")
        # A gradient is rounded four times on its way.
        yield Case(
            f"experts, {name}", partial(_experts, **options), arguments, 4 * ROUNDING[dtype], is_product=True
        )

    tolerance = 4 * ROUNDING["bfloat16"]
    shard = _layer(301, 136, 72, "bfloat16") | {"expert_map": Integers([5, -1, 0, 3, 1, -1, 2, 4])}
    yield Case(
        "experts, a mapped shard", partial(_experts, total_experts=8), shard, tolerance, is_product=True
    )
    mlp = _layer(460, 136, 72, "bfloat16")
    del mlp["ids"], mlp["weights"]
    rows: Inputs = {
        "rows": mlp.pop("x"),
        "row_weights": Floats((460,), "bfloat16", 0.5),
        "group_sizes": Integers([257, 0, 63, 1, 130, 2]),
    }
    yield Case("sorted_experts", partial(_product, "sorted_experts"), mlp | rows, tolerance, is_product=True)


def _quantized_product_cases() -> Iterator[Case]:
    tolerance = ROUNDING["bfloat16"]
    schemes: dict[str, Options] = {
        "mxfp4": {"format": "mxfp4"},
        "nvfp4": {"format": "nvfp4"},
        "block fp8": {"format": "fp8", "block": (128, 128)},
    }
    for (name, scheme), tokens in itertools.product(schemes.items(), (3, 401)):
        layer = _layer(tokens, 384, 128, "bfloat16", frozen=True)
        function = partial(_experts, scheme=scheme)
        yield Case(
            f"experts, {name} weights, {tokens} tokens", function, layer, 4 * tolerance, is_product=True
        )

    for recipe in RECIPES:
        inputs = _grouped_inputs([257, 0, 63, 1, 130], 272, 144, "bfloat16")
        name = f"grouped_gemm, {recipe} recipe"
        if recipe == "nvfp4":  # Each device would round the gradients with other random bits.
            del inputs["grad_out"]
            name += ", forward"
        yield Case(name, partial(_grouped_gemm, recipe=recipe), inputs, tolerance, is_product=True)

    # Blackwell's MXFP8 tensor cores take widths of whole blocks.
    inputs = _grouped_inputs([257, 0, 63, 1, 130], 288, 160, "bfloat16")
    function = partial(_grouped_gemm, recipe="mxfp8")
    yield Case("grouped_gemm, mxfp8 recipe, whole blocks", function, inputs, tolerance, is_product=True)


def _batched_cases() -> Iterator[Case]:
    for name, rows, recipe in [
        ("batched_gemm", 160, None),
        ("batched_gemm, mxfp8 recipe, 32 rows", 32, "mxfp8"),
        ("batched_gemm, mxfp8 recipe, 160 rows", 160, "mxfp8"),
    ]:
        inputs = {
            "x": Floats((rows, 3, 96)),
            "w": _weight(3, 160, 96, fan_in=96),
            "bias": Floats((3, 160)),
            "grad_out": Floats((rows, 3, 160)),
        }
        case = Case(name, partial(_product, "batched_gemm", recipe=recipe), inputs, ROUNDING["bfloat16"])
        yield case
    # Sizes that are not multiples of 32 could be widened instead.
    yield dataclasses.replace(case, name="batched_gemm, native MXFP8", native_mxfp8=True)


def _parts(quantized: Any) -> Arrays:
    return {
        "decoded": quantized.dequantize(),
        **{
            f"{side}_{name}": getattr(getattr(quantized, side), name)
            for side in ("row", "col")
            for name in ("data", "scale")
        },
    }


def _quantize(name: str, framework: Framework, **arguments: Any) -> Arrays:
    return _parts(getattr(framework.ops, name)(columnwise=True, **arguments))


def _quantization_cases() -> Iterator[Case]:
    x = Floats((272, 320))
    schemes: dict[str, Options] = {
        "mxfp8, swizzled": {"format": "mxfp8", "swizzle": True},
        "mxfp4": {"format": "mxfp4"},
        "nvfp4, transformed and stochastic": {"format": "nvfp4", "rht": True, "seed": 7},
        "fp8 in blocks": {"format": "fp8", "block": (1, 128)},
    }
    for name, options in schemes.items():
        yield Case(f"quantize, {name}", partial(_quantize, "quantize", **options), {"x": x})
    splits = partial(_quantize, "split_quantize", format="nvfp4")
    yield Case("split_quantize", splits, {"x": x, "sizes": Integers([130, 0, 1, 100])})


def all_cases() -> list[Case]:
    return [
        *_router_cases(),
        *_row_cases(),
        *_quantization_cases(),
        *_product_cases(),
        *_quantized_product_cases(),
        *_batched_cases(),
    ]
