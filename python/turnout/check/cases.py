"""The cases. Their sizes are off every tile, and they have empty groups and dropped slots."""

import random
from collections.abc import Iterator
from functools import partial
from typing import Any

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
    for name, tokens, experts, k, options in [
        ("top-2 of 8", 2000, 8, 2, {}),
        ("top-8 of 256 in groups", 70, 256, 8, DEEPSEEK),
        ("top-33 of 1100", 70, 1100, 33, {"score": "softmax"}),
    ]:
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
    weights = Floats((301, 3))
    yield Case(
        "combine", _combine, {"rows": rows, "weights": weights, "ids": ids, "grad_out": tokens}, tolerance
    )
    entries: Inputs = {
        "x": tokens,
        "indices": _integers(0, 301, 903),
        "weights": Floats((903,)),
    }
    in_range = entries | {"start": Integers(17), "end": Integers(800), "grad_out": rows}
    yield Case("ragged_gather", partial(_call, "ragged_gather"), in_range, tolerance)
    yield Case("ragged_gather_reduce", _gather_reduce, entries | {"grad_out": tokens}, tolerance)


def _grouped_gemm(framework: Framework, w: Any, **arguments: Any) -> Arrays:
    return _call(
        "grouped_gemm", framework, w=framework.transposed(w), **framework.transposed_options, **arguments
    )


def _grouped_inputs(sizes: list[int], inputs: int, outputs: int, dtype: str) -> Inputs:
    rows = sum(sizes) + 9
    return {
        "x": Floats((rows, inputs), dtype),
        "w": _weight(len(sizes), outputs, inputs, fan_in=inputs, dtype=dtype),
        "bias": Floats((len(sizes), outputs), dtype),
        "group_sizes": Integers(sizes),
        "grad_out": Floats((rows, outputs), dtype),
    }


def _experts(framework: Framework, w_up: Any, w_down: Any, **arguments: Any) -> Arrays:
    w_up, w_down = framework.transposed(w_up), framework.transposed(w_down)
    return _call("experts", framework, w_up=w_up, w_down=w_down, **framework.transposed_options, **arguments)


def _layer(tokens: int, d: int, n: int, dtype: str, gated: bool = True) -> Inputs:
    count, k, up = 6, 4, 2 * n if gated else n
    return {
        "x": Floats((tokens, d), dtype),
        "ids": _integers(-1, count - 1, tokens, k),
        "weights": Floats((tokens, k), dtype, 0.5),
        "w_up": _weight(count, up, d, fan_in=d, dtype=dtype),
        "w_down": _weight(count, d, n, fan_in=n, dtype=dtype),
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
    for name, layer, dtype, options in [
        ("more tiles than SMs", (2000, 520, 264), "bfloat16", {}),
        ("3 tokens", (3, 520, 264), "bfloat16", {}),
        ("clamped, float16", (301, 136, 72), "float16", oai),
        ("gelu, float32", (301, 72, 40), "float32", {"activation": "gelu", "weight_inputs": True}),
    ]:
        arguments = _layer(*layer, dtype, gated=options.get("activation") != "gelu")
        # A gradient is rounded four times on its way.
        yield Case(
            f"experts, {name}", partial(_experts, **options), arguments, 4 * ROUNDING[dtype], is_product=True
        )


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
    return [*_router_cases(), *_row_cases(), *_product_cases(), *_quantization_cases()]
