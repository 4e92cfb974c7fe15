"""A trainer's experts against the same weights as vLLM stores them, on each backend.

tests/hosts/vllm has the real engine, on the CPU alone.
"""

from types import SimpleNamespace

import pytest
import torch

from turnout.hf import TurnoutConfig
from turnout.hf._weights import traits_of, weight_of
from turnout.torch import experts
from turnout.vllm._storage import Storage

from .hf_checkpoints import load, make_model

GPT_OSS = {"activation": "swiglu_oai", "interleaved": True}


@pytest.mark.parametrize(
    ("name", "format", "block"),
    [
        ("qwen3_moe", None, None),
        ("gpt_oss", None, None),
        ("gpt_oss", "mxfp4", (1, 32)),
        ("qwen3_moe", "fp8", (128, 128)),
        ("qwen3_moe", "int4", (1, 32)),
    ],
)
def test_any_batch_gets_the_bits_of_a_training_step(device, monkeypatch, tmp_path, name, format, block):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    make_model(name, width=128, hidden=256).save_pretrained(tmp_path)
    options = {"quantization_config": TurnoutConfig(format, block=block)} if format else {}
    model = load(tmp_path, "turnout_packed" if format else "turnout", torch.bfloat16, **options)
    module = model.model.layers[0].mlp.experts.to(device).train()
    # Each expert has more rows than the kernels for decoding take.
    x, (weights, ids) = (
        torch.randn(1200, 256, device=device).bfloat16(),
        torch.rand(1200, 8, device=device).topk(2),
    )
    want = module(x.clone().requires_grad_(), ids, weights)
    assert want.requires_grad

    layer = SimpleNamespace()
    for ours, theirs in (("w13", "gate_up_proj"), ("w2", "down_proj")):
        w = weight_of(module, theirs, traits_of(module))
        halves = [half.mT for half in (w if isinstance(w, tuple) else [w])]
        setattr(
            layer,
            f"{ours}_weight",
            torch.cat([half.row.data if format else half for half in halves], 1).contiguous(),
        )
        setattr(layer, f"{ours}_weight_scale", format and torch.cat([half.row.scale for half in halves], 1))
    options = (
        GPT_OSS | {"b_up": module.gate_up_proj_bias, "b_down": module.down_proj_bias}
        if name == "gpt_oss"
        else {}
    )
    w_up, w_down = (Storage(format, block).weight(layer, projection) for projection in ("w13", "w2"))
    for size in (1, 8, 100, 1200):
        with torch.no_grad():
            got = experts(
                x[:size], ids[:size].int(), weights[:size], w_up, w_down, **options, batch_invariant=True
            )
        assert torch.equal(got, want[:size]), size
