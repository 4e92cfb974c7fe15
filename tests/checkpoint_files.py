"""Writes small checkpoints in each layout, and decodes them by the layouts' own formulas, in NumPy."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

# The name of the scales and the values that share one. None is the whole axis.
FP8 = {
    "deepseek": ("weight_scale_inv", 128, 128),
    "deepseek_own": ("scale", 128, 128),
    "fp8_blocks": ("weight_scale", 128, 128),
    "fp8_groups": ("weight_scale", 1, 128),
    "fp8_rows": ("weight_scale", 1, None),
    "fp8_tensor": ("weight_scale", None, None),
}
# The names of the codes and the scales, and the types of the two.
MX = {
    "deepseek_v4": ("weight", "scale", np.int8, ml_dtypes.float8_e8m0fnu),
    "mxfp4_packed": ("weight_packed", "weight_scale", np.uint8, np.uint8),
    "mxfp8": ("weight", "weight_scale_inv", ml_dtypes.float8_e4m3fn, np.uint8),
}
# The length of a group, and the checkpoint's `quantization_config`.
INT4 = {
    "int4": (32, {"quant_method": "compressed-tensors"}),
    "int4_asymmetric": (128, {"quant_method": "compressed-tensors"}),
    "gptq": (64, {"quant_method": "gptq", "group_size": 64}),
    "gptq_v2": (32, {"quant_method": "gptq", "checkpoint_format": "gptq_v2"}),
    "awq": (32, {"quant_method": "awq", "version": "gemm"}),
}
LAYOUTS = ["gpt_oss", "modelopt", "compressed_tensors", *FP8, *MX, *INT4]
EXPERTS, HIDDEN, PREFIX = 3, 160, "model.layers.1.mlp.experts."
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def unpack(codes):
    return E2M1[np.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], -1)]


def pack_words(numbers, bits=4, order=None):
    """Along the last axis, as int32."""
    fields = numbers.reshape(len(numbers), -1, 32 // bits)[..., order or slice(None)].astype(np.uint32)
    words = (fields << np.arange(0, 32, bits, dtype=np.uint32)).sum(-1, dtype=np.uint32)
    return np.ascontiguousarray(words).view(np.int32)


def integer_projection(layout, rows, cols, random, length=None, bits=4, reorder=False):
    length = length or INT4[layout][0]
    group, grid = (np.arange(cols) // length).astype(np.int32), (rows, -(-cols // length))
    group = random.permutation(group) if reorder else group
    codes, zero = random.integers(2**bits, size=(rows, cols)), random.integers(2**bits, size=grid)
    scale = random.uniform(1e-2, 2e-2, grid).astype(ml_dtypes.bfloat16 if layout == "int4" else np.float16)
    if layout.startswith("int4"):
        tensors = {
            "weight_packed": pack_words(codes, bits),
            "weight_scale": scale,
            "weight_shape": np.array([rows, cols]),
        }
        tensors |= {"weight_g_idx": group} if reorder else {}
        if layout == "int4":
            zero[:] = 2 ** (bits - 1)
        else:
            tensors["weight_zero_point"] = pack_words(zero.T, bits).T.copy()
    elif layout == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        tensors = {"qweight": pack_words(codes.T, 4, order), "qzeros": pack_words(zero.T, 4, order)}
    else:
        offset = pack_words(np.full_like(zero.T, layout == "gptq"), bits)
        tensors = {
            "qweight": pack_words(codes, bits).T.copy(),
            "qzeros": pack_words(zero.T, bits) - offset,
            "g_idx": group,
        }
    tensors |= {"scales": scale.T.copy()} if "qweight" in tensors else {}
    return tensors, (codes - zero[:, group]).astype(np.float32) * scale[:, group].astype(np.float32)


def configure(folder, layout):
    """Writes what a layout needs beside its tensors."""
    if layout in INT4:
        (folder / "config.json").write_text(json.dumps({"quantization_config": INT4[layout][1]}))


def projection(layout, rows, cols, random, **options):
    """One projection's tensors, and its float32 values [rows, cols]."""
    if layout in INT4:
        return integer_projection(layout, rows, cols, random, **options)
    if layout in FP8:
        name, high, wide = FP8[layout][0], FP8[layout][1] or rows, FP8[layout][2] or cols
        codes = random.normal(0, 50, (rows, cols)).astype(ml_dtypes.float8_e4m3fn)
        scale = random.uniform(1e-3, 2e-3, (-(-rows // high), -(-cols // wide))).astype(np.float32)
        spread = scale.repeat(high, 0).repeat(wide, 1)[:rows, :cols]
        scale = scale.reshape(1) if layout == "fp8_tensor" else scale
        return {"weight": codes, name: scale}, codes.astype(np.float32) * spread
    if layout in MX:
        codes_name, scale_name, code_type, scale_type = MX[layout]
        scale = random.integers(120, 124, size=(rows, cols // 32), dtype=np.uint8)
        if layout == "mxfp8":
            codes = random.normal(0, 3, (rows, cols)).astype(code_type)
        else:
            codes = random.integers(256, size=(rows, cols // 2), dtype=np.uint8)
        values = codes.astype(np.float32) if layout == "mxfp8" else unpack(codes)
        tensors = {codes_name: codes.view(code_type), scale_name: scale.view(scale_type)}
        return tensors, np.ldexp(values, scale.repeat(32, 1).astype(int) - 127)
    codes = random.integers(256, size=(rows, cols // 2), dtype=np.uint8)
    scale = random.uniform(1, 8, (rows, cols // 16)).astype(ml_dtypes.float8_e4m3fn)
    spread, factor = scale.astype(np.float32).repeat(16, 1), np.float32(random.uniform(100, 300))
    if layout == "modelopt":
        tensors = {"weight": codes, "weight_scale_2": np.array(1 / factor), "input_scale": np.array(factor)}
        return tensors | {"weight_scale": scale}, unpack(codes) * (spread * (1 / factor))
    tensors = {"weight_packed": codes, "weight_scale": scale, "weight_global_scale": np.array([factor])}
    return tensors, unpack(codes) * (spread / factor)


def gpt_oss_layer(experts, hidden, width, random):
    tensors, values = {}, {}
    for role, name, rows, cols in (("up", "gate_up", 2 * width, hidden), ("down", "down", hidden, width)):
        blocks = random.integers(256, size=(experts, rows, cols // 32, 16), dtype=np.uint8)
        scales = random.integers(120, 124, size=blocks.shape[:-1], dtype=np.uint8)
        bias = random.normal(size=(experts, rows)).astype(ml_dtypes.bfloat16)
        tensors |= {f"{name}_proj_blocks": blocks, f"{name}_proj_scales": scales, f"{name}_proj_bias": bias}
        decoded = np.ldexp(unpack(blocks), scales[..., None].astype(int) - 127)
        values |= {f"w_{role}": decoded.reshape(experts, rows, cols).mT, f"b_{role}": bias.astype(np.float32)}
    return tensors, values


def make_layer(layout, width=128, names=("gate_proj", "up_proj", "down_proj"), **options):
    """A layer's tensors by name, and its weights and biases in float32, as `experts` takes them."""
    random = np.random.default_rng(0)
    if layout == "gpt_oss":
        tensors, values = gpt_oss_layer(EXPERTS, HIDDEN, width, random)
        return {PREFIX + name: tensor for name, tensor in tensors.items()}, values
    tensors, values = {}, {name: [] for name in names}
    for expert in range(EXPERTS):
        for name in names:
            shape = (HIDDEN, width) if name == names[-1] else (width, HIDDEN)
            own, decoded = projection(layout, *shape, random, **options)
            tensors |= {f"{PREFIX}{expert}.{name}.{key}": tensor for key, tensor in own.items()}
            values[name].append(decoded.T)
    *ups, down = (np.stack(matrices) for matrices in values.values())
    return tensors, {"w_up": np.concatenate(ups, -1), "w_down": down}


def fuse(tensors, in_out=False):
    """Each layer's tensors joined as `gate_up_proj`, `gate_up_proj_scale_inv` and so on."""
    fused = {name: t for name, t in tensors.items() if ".experts." not in name}
    for name in [name for name in tensors if ".experts.0.down_proj." in name]:
        prefix, _, last = name.partition("0.down_proj.")
        count = sum(key.startswith(prefix) and key.endswith(f".down_proj.{last}") for key in tensors)
        for joined, parts in (("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",))):
            each = [np.concatenate([tensors[f"{prefix}{e}.{p}.{last}"] for p in parts]) for e in range(count)]
            stack = np.stack(each)
            fused[prefix + joined + last.removeprefix("weight")] = stack.mT.copy() if in_out else stack
    return fused


def save_shards(tensors, folder, shards=2):
    """Deals the tensors out in turn, so that each expert spans shards."""
    files = {name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    return folder
