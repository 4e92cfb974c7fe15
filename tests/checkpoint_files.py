"""Writes small checkpoints in the four layouts, and decodes them by the layouts' own formulas, in NumPy."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

LAYOUTS = ["gpt_oss", "modelopt", "compressed_tensors", "deepseek"]
EXPERTS, HIDDEN, PREFIX = 3, 160, "model.layers.1.mlp.experts."
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def unpack(codes):
    return E2M1[np.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], -1)]


def projection(layout, rows, cols, random):
    """One projection's tensors, and its float32 values [rows, cols]."""
    if layout == "deepseek":
        codes = random.normal(0, 50, (rows, cols)).astype(ml_dtypes.float8_e4m3fn)
        scale = random.uniform(1e-3, 2e-3, (-(-rows // 128), -(-cols // 128))).astype(np.float32)
        spread = scale.repeat(128, 0).repeat(128, 1)[:rows, :cols]
        return {"weight": codes, "weight_scale_inv": scale}, codes.astype(np.float32) * spread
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


def make_layer(layout, width=128, names=("gate_proj", "up_proj", "down_proj")):
    """A layer's tensors by name, and its weights and biases in float32, as `experts` takes them."""
    random = np.random.default_rng(0)
    if layout == "gpt_oss":
        tensors, values = gpt_oss_layer(EXPERTS, HIDDEN, width, random)
        return {PREFIX + name: tensor for name, tensor in tensors.items()}, values
    tensors, values = {}, {name: [] for name in names}
    for expert in range(EXPERTS):
        for name in names:
            shape = (HIDDEN, width) if name == names[-1] else (width, HIDDEN)
            own, decoded = projection(layout, *shape, random)
            tensors |= {f"{PREFIX}{expert}.{name}.{key}": tensor for key, tensor in own.items()}
            values[name].append(decoded.T)
    *ups, down = (np.stack(matrices) for matrices in values.values())
    return tensors, {"w_up": np.concatenate(ups, -1), "w_down": down}


def save_shards(tensors, folder, shards=2):
    """Deals the tensors out in turn, so that each expert spans shards."""
    files = {name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    return folder
