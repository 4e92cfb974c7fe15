"""turnout inside transformers, beside the experts that transformers ships."""

import importlib
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from turnout.bench.runner import Bench, suite
from turnout.bench.workloads import Layer, expert_weights, normal, quantized_weight, routing, verify
from turnout.torch import experts

GRANITE = Layer("granite-1b", 2048, 1024, 512, 32, 8)


def _modeling(name: str) -> Any:
    """A model's module in transformers, which is imported only for the suites that need it."""
    importlib.import_module("turnout.hf")
    return importlib.import_module(f"transformers.models.{name}.modeling_{name}")


def _qwen3_model(bench: Bench, layer: Layer) -> Any:
    qwen3 = _modeling("qwen3_moe")
    config = qwen3.Qwen3MoeConfig(
        vocab_size=8192,
        num_hidden_layers=4,
        hidden_size=layer.hidden,
        moe_intermediate_size=layer.width,
        num_experts=layer.experts,
        num_experts_per_tok=layer.top_k,
        norm_topk_prob=True,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=layer.hidden // 16,
        use_cache=False,
    )
    with bench.device:
        return qwen3.Qwen3MoeForCausalLM._from_config(config, dtype=torch.bfloat16).train()


@suite("model", needs=("transformers",))
def whole_model(bench: Bench) -> None:
    (layer,) = bench.layers("qwen3-30b")
    model = _qwen3_model(bench, layer)
    tokens = torch.randint(model.config.vocab_size, (8, layer.tokens // 8), device=bench.device)

    def step(implementation: str) -> Tensor:
        model.set_experts_implementation(implementation)
        loss: Tensor = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        model.zero_grad()
        return loss.detach()

    # Only the first block sees the same input under both: after it, rounding changes some routing.
    first_block: list[Tensor] = []
    steps = {name: partial(step, name) for name in ("turnout", "grouped_mm")}
    with model.model.layers[0].mlp.register_forward_hook(lambda _, __, y: first_block.append(y.detach())):
        verify("loss", steps["turnout"](), steps["grouped_mm"](), tolerance=0.002)
    verify("first MoE block", first_block.pop(0), first_block.pop())

    def peak_gib(name: str) -> float | None:
        if bench.device.type == "cpu":
            return None
        torch.cuda.reset_peak_memory_stats()
        steps[name]()
        return torch.cuda.max_memory_allocated() / 2**30

    seconds = bench.race(steps)
    table = bench.table(
        "4 layers of Qwen3-30B-A3B, 8 x 2048 tokens, forward plus backward", ["ms", "peak GiB"]
    )
    for name in steps:
        table.add(name, 1e3 * seconds[name], peak_gib(name))
    bench.require("speed / transformers' default", seconds["grouped_mm"] / seconds["turnout"], at_least=1.35)


def _packed_on_cpu(bench: Bench, layer: Layer) -> None:
    copies = 16
    x = normal(layer.tokens, layer.hidden, device=bench.device)
    routes = [routing(layer, bench.device) for _ in range(copies)]
    plain = expert_weights(layer, bench.device)
    four_bits = ("mxfp4", "nvfp4", "int4")
    formats: dict[str, dict[str, Any]] = {name: {"format": name} for name in (*four_bits, "mxfp8")}
    formats["fp8 128x128"] = {"format": "fp8", "block": (128, 128)}

    def forward(w_up: Any, w_down: Any, index: int) -> Tensor:
        ids, weights = routes[index]
        return experts(x, ids, weights, w_up, w_down)

    calls = {"bf16": partial(forward, *plain)}
    for name, options in formats.items():
        w_up, w_down = (quantized_weight(w, **options) for w in plain)
        calls[name] = partial(forward, w_up, w_down)
        verify(name, calls[name](0), forward(w_up.dequantize(x.dtype), w_down.dequantize(x.dtype), 0))
    seconds = bench.race_in_graphs(calls, copies)
    table = bench.table("One BF16 token through that layer, by the weights' format", ["ms", "speed / BF16"])
    for name in calls:
        table.add(name, 1e3 * seconds[name], seconds["bf16"] / seconds[name])
    for name in four_bits:
        bench.require(f"T = 1, {name}, speed / BF16", seconds["bf16"] / seconds[name], at_least=1.0)


@suite("cpu", on_gpu=False, needs=("transformers",))
def granite_on_cpu(bench: Bench) -> None:
    layer = GRANITE.shrunk() if bench.tiny else GRANITE
    granite = _modeling("granitemoe")
    config = granite.GraniteMoeConfig(
        hidden_size=layer.hidden, intermediate_size=layer.width, num_local_experts=layer.experts
    )
    module = granite.GraniteMoeExperts(config).requires_grad_(False)
    for parameter in module.parameters():
        parameter.normal_(std=parameter.shape[-1] ** -0.5)

    def forward(implementation: str, batches: list[tuple[Tensor, Tensor, Tensor]], index: int) -> Tensor:
        config._experts_implementation = implementation
        y: Tensor = module(*batches[index])
        return y

    names = ["turnout", "eager", "grouped_mm"]
    title = f"A Granite-1B layer on {torch.get_num_threads()} CPU threads, FP32, forward, ms"
    table = bench.table(title, [*names, "speed / faster peer"])
    for tokens, copies in ((1, 16), (layer.tokens, 1)):
        sized = replace(layer, tokens=tokens)
        batches = [(torch.randn(tokens, layer.hidden), *routing(sized, bench.device)) for _ in range(copies)]
        calls = {name: partial(forward, name, batches) for name in names}
        want = calls["eager"](0)
        for name in ("turnout", "grouped_mm"):
            verify(f"{name}, T = {tokens}", calls[name](0), want, tolerance=1e-5)
        seconds = bench.race_in_graphs(calls, copies)
        speed = min(seconds["eager"], seconds["grouped_mm"]) / seconds["turnout"]
        table.add(f"T = {tokens}", *(1e3 * seconds[name] for name in names), speed)
        bench.require(f"T = {tokens}, speed / faster peer", speed, at_least=1.0)
    _packed_on_cpu(bench, replace(layer, tokens=1))
