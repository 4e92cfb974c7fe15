"""PEFT's LoRA on the experts of transformers models, beside the same models with frozen experts."""

import copy
import gc
import importlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from turnout.bench.runner import Bench, suite
from turnout.bench.workloads import Layer, WrongResultError, verify

_NEEDS = ("transformers", "peft")
_EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def _config(bench: Bench, layer: Layer, layers: int) -> Any:
    """That of the layer's released model, with the vocabulary cut as the number of layers is."""
    transformers = importlib.import_module("transformers")
    importlib.import_module("turnout.peft")
    sizes = {"hidden_size": layer.hidden, "num_experts_per_tok": layer.top_k, "use_cache": False}
    if layer.name.startswith("qwen3"):
        kind, heads, vocabulary = "qwen3_moe", (32, 4, 128), 151936 * layers // 48
        sizes |= {"moe_intermediate_size": layer.width, "num_experts": layer.experts, "norm_topk_prob": True}
    else:
        kind, heads, vocabulary = "gpt_oss", (64, 8, 64), 201088 * min(layers, 24) // 24
        sizes |= {"intermediate_size": layer.width, "num_local_experts": layer.experts}
    if bench.tiny:
        layers, heads, vocabulary = 1, (2, 1, 16), 64
    sizes |= dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True))
    return transformers.AutoConfig.for_model(kind, num_hidden_layers=layers, vocab_size=vocabulary, **sizes)


def _model(config: Any, implementation: str) -> Any:
    gc.collect()  # Any model before this one.
    return importlib.import_module("transformers").AutoModelForCausalLM.from_config(
        config, dtype=torch.bfloat16, experts_implementation=implementation
    )


def _adapted(model: Any, rank: int, modules: list[str], parameters: list[str] | None) -> Any:
    peft = importlib.import_module("peft")
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=modules, target_parameters=parameters)
    return peft.get_peft_model(model, config).train()


def _stepper(model: Any, tokens: Tensor, rate: float = 1e-4) -> Callable[[], Tensor]:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=rate, fused=True)

    def step() -> Tensor:
        loss: Tensor = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def _share_trained(model: Any) -> float:
    """Of the experts' adapters: those whose B has left zero, because they were sent a token."""
    wrappers = [module for module in model.modules() if hasattr(module, "parameter_name")]
    moved = [w.lora_B["default"].weight.view(-1, w.num_experts).any(0) for w in wrappers]
    if not moved or not all(flags.any() for flags in moved):
        raise WrongResultError("an adapter on the experts has not trained")
    return float(torch.cat(moved).float().mean())


def _peak_bytes(step: Callable[[], object], device: torch.device) -> int:
    """Of a step after the first, which makes the optimizer's state."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated()


def _four_layers(bench: Bench, layer: Layer) -> None:
    with bench.device:
        base = _model(_config(bench, layer, 4), "turnout")
    tokens = torch.randint(base.config.vocab_size, (2, 8) if bench.tiny else (16, 512), device=bench.device)
    contenders = {
        "experts frozen": ("turnout", None),
        "LoRA on experts": ("turnout", _EXPERTS),
        "the same without turnout": ("grouped_mm", _EXPERTS),
    }
    steps, losses, peaks, shared_bytes = {}, {}, {}, torch.cuda.memory_allocated()
    for name, (implementation, parameters) in contenders.items():
        others_bytes = torch.cuda.memory_allocated() - shared_bytes
        model = copy.deepcopy(base, {id(p): p for p in base.parameters()})  # They share the frozen weights.
        model.set_experts_implementation(implementation)
        steps[name] = _stepper(_adapted(model, 16, ["q_proj", "v_proj"], parameters), tokens)
        losses[name] = steps[name]()
        verify(f"loss with {name}", losses[name], losses["experts frozen"], tolerance=0.002)
        peaks[name] = (_peak_bytes(steps[name], bench.device) - others_bytes) / 2**30
        if parameters:
            _share_trained(model)

    seconds = bench.race(steps)
    title = f"4 layers of {layer.name}, 16 x 512 tokens, a step with LoRA of rank 16 on q and v"
    table = bench.table(title, ["ms", "peak GiB"])
    for name in steps:
        table.add(name, 1e3 * seconds[name], peaks[name] or None)
    for what, figures, bound in (("time", seconds, 1.15), ("memory", peaks, 1.2)):
        if frozen := figures["experts frozen"]:
            ratio = figures["LoRA on experts"] / frozen
            bench.require(f"{layer.name}, {what} / frozen experts", ratio, at_most=bound)


@suite("peft", needs=_NEEDS)
def four_layers(bench: Bench) -> None:
    for layer in bench.layers("qwen3-30b", "gpt-oss-20b"):
        _four_layers(bench, layer)


def _random_packed_gpt_oss(config: Any, device: torch.device) -> Any:
    """As "turnout_packed" loads a checkpoint. The experts never exist in any other form."""
    packed_experts = importlib.import_module("turnout.hf._mxfp4").PackedExperts
    with torch.device("meta"):
        model = _model(config, "turnout_packed")
    for block in model.model.layers:
        block.mlp.experts = packed_experts(block.mlp.experts)
    model.to_empty(device=device).requires_grad_(False)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    for name, parameter in model.named_parameters():
        if name.endswith("_blocks"):
            parameter.random_(256)
        elif name.endswith("_scales"):
            parameter.fill_(120)  # 2^-7, which gives the weights a standard deviation of 0.02.
        elif "norm" in name:
            parameter.fill_(1)
        else:  # Large embeddings keep the tokens apart in every layer, so that they spread over the experts.
            parameter.normal_(std=0.15 * config.hidden_size**0.5 if "embed_tokens" in name else 0.02)
    return model


@suite("peft-120b", needs=_NEEDS)
def whole_gpt_oss(bench: Bench) -> None:
    table = bench.table(
        "GPT-OSS-120B with random MXFP4 experts, 2048 tokens, gradient checkpointing (needs 80 GB)",
        ["tokens/s", "weights GiB", "peak GiB", "share of experts trained"],
    )
    if not bench.tiny and torch.cuda.mem_get_info()[1] < 80e9:
        table.add("LoRA of rank 4", None, None, None, None)
        return
    (layer,) = bench.layers("gpt-oss-20b")
    config = _config(bench, replace(layer, experts=4 * layer.experts, width=layer.hidden), 36)
    model = _random_packed_gpt_oss(config, bench.device)
    weights_gib = sum(p.nbytes for p in model.parameters()) / 2**30
    model.gradient_checkpointing_enable()
    tokens = torch.randint(config.vocab_size, (1, 16 if bench.tiny else 2048), device=bench.device)
    step = _stepper(_adapted(model, 4, [], _EXPERTS), tokens, rate=1e-3)

    first_loss = float(step())
    peak_gib = _peak_bytes(step, bench.device) / 2**30
    seconds = bench.race({"step": step}, rounds=3)["step"]
    speed = tokens.numel() / seconds
    table.add("LoRA of rank 4", speed, weights_gib, peak_gib or None, _share_trained(model))
    if not (last_loss := float(step())) < first_loss:
        raise WrongResultError(f"the loss on one batch went from {first_loss} to {last_loss}")
