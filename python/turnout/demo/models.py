"""What the demo trains: a new byte-level model sized for the device, or a pretrained checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.utils.quantization_config import Mxfp4Config

from turnout.demo.text import ByteTokenizer
from turnout.hf._weights import traits_of

Model = Any  # A transformers causal language model.


@dataclass(frozen=True)
class Setup:
    """A model and how to train it."""

    name: str
    tokenizer: Any
    load: Callable[..., Model]  # Takes the keywords `dtype` and `experts_implementation`.
    optimizer: Callable[[list[Tensor]], torch.optim.Optimizer]
    steps: int
    sequences: int
    context: int
    held_out_sequences: int
    balance_coefficient: float = 0.0


def dtype_on(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def from_scratch(device: torch.device) -> Setup:
    """A Qwen3-MoE. On a GPU its MoE layers are those of Granite-1B."""
    on_gpu = device.type == "cuda"
    layers, hidden, width, experts, top_k = (4, 1024, 512, 32, 8) if on_gpu else (2, 96, 96, 8, 2)

    def load(**options: Any) -> Model:
        config = transformers.AutoConfig.for_model(
            "qwen3_moe",
            vocab_size=ByteTokenizer.vocabulary_size,
            num_hidden_layers=layers,
            hidden_size=hidden,
            moe_intermediate_size=width,
            num_experts=experts,
            num_experts_per_tok=top_k,
            norm_topk_prob=True,
            num_attention_heads=4,
            num_key_value_heads=4,
            head_dim=64 if on_gpu else 16,
        )
        with device:
            return transformers.AutoModelForCausalLM.from_config(config, **options)

    return Setup(
        name=f"a new Qwen3-MoE ({layers} layers of width {hidden}, top {top_k} of {experts} experts)",
        tokenizer=ByteTokenizer(),
        load=load,
        optimizer=partial(torch.optim.AdamW, lr=1e-3 if on_gpu else 5e-3, betas=(0.9, 0.95), fused=True),
        steps=200 if on_gpu else 300,
        sequences=128 if on_gpu else 16,
        context=128 if on_gpu else 64,
        held_out_sequences=256,
        balance_coefficient=0.01,
    )


def pretrained(checkpoint: str, device: torch.device) -> Setup:
    """Fine-tuning with Adafactor, whose state takes next to no memory beside the weights."""
    on_gpu = device.type == "cuda"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint, model_max_length=2**62)
        quantization = getattr(
            transformers.AutoConfig.from_pretrained(checkpoint), "quantization_config", None
        )
    except (OSError, ValueError) as error:
        raise ValueError(f"--model {checkpoint} is not a checkpoint that can be loaded: {error}") from error
    is_packed = isinstance(quantization, dict) and quantization.get("quant_method") == "mxfp4"
    # Where it has its Triton kernels, transformers would keep the experts packed, and they would not learn.
    options = {"quantization_config": Mxfp4Config(dequantize=True)} if is_packed else {}
    return Setup(
        name=checkpoint,
        tokenizer=tokenizer,
        load=partial(transformers.AutoModelForCausalLM.from_pretrained, checkpoint, **options),
        optimizer=partial(torch.optim.Adafactor, lr=2e-3),
        steps=50 if on_gpu else 10,
        sequences=16 if on_gpu else 2,
        context=512 if on_gpu else 128,
        held_out_sequences=32 if on_gpu else 4,
    )


def experts_modules(model: Model) -> list[nn.Module]:
    modules = [m for m in model.modules() if traits_of(m) or hasattr(m, "frozen_weights")]
    if not modules:
        raise ValueError(f"{type(model).__name__} has no experts that use transformers' experts interface")
    return modules
