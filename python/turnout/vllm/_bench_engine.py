"""One engine of the benchmark: a real model's shapes, with random weights and no tokenizer."""

import json
import os
import pkgutil
import time
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from turnout.vllm import _private

CONFIGS: dict[str, dict[str, Any]] = {
    "gpt-oss-20b": {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "num_hidden_layers": 24,
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "quantization_config": {"quant_method": "mxfp4"},
    },
    "qwen3-30b": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "vocab_size": 151936,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "quantization_config": {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": ["lm_head", *(f"model.layers.{i}.mlp.gate" for i in range(48))],
        },
    },
}
BATCHES = (1, 8, 32, 128)
PROMPT = 2048
_SHORT_PROMPT, _FIRST_STEPS, _TIMED_STEPS = 16, 4, 60
_E2M1_RMS = 2.93  # Of the 16 codes.


def _randomize(name: str, p: Tensor) -> None:
    """Each block adds little to a token's embedding, so that different tokens choose different experts."""
    torch.manual_seed(zlib.crc32(name.encode()))
    gain = 0.2 if "w2_" in name or "o_proj" in name else 1.0
    if name.endswith("scale_inv"):
        p.fill_(gain / (128 * p.shape[-1]) ** 0.5)
    elif p.dtype == torch.uint8 and "scale" in name:
        p.fill_(127 + torch.tensor(gain / _E2M1_RMS / (32 * p.shape[-1]) ** 0.5).log2().round().int())
    elif p.dtype == torch.uint8:
        p.random_(256)
    elif p.dtype == torch.float8_e4m3fn or "embed" in name:
        p.copy_(torch.randn_like(p, dtype=torch.bfloat16))
    elif "norm" in name:
        p.fill_(1)
    elif "bias" in name or "sinks" in name:
        p.normal_(std=0.01)
    elif p.ndim > 1:
        p.normal_(std=gain / p.shape[-1] ** 0.5)


class Engine:
    """vLLM reads its settings when it is imported, so a process holds one engine."""

    def __init__(self, config: dict[str, Any], turnout: bool, folder: Path, **options: Any) -> None:
        os.environ |= {"VLLM_USE_TURNOUT": str(int(turnout)), "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        # Nothing is to leave this machine.
        os.environ |= dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE"), "1")
        os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        import vllm

        @_private.register_loader("random")
        class Loader(_private.DummyLoader):  # type: ignore[misc, name-defined]
            def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
                for name, parameter in model.named_parameters():
                    _randomize(name, parameter.data)

        # vLLM's own store would listen on every address.
        address = {_private.executor_address.__name__: lambda _: (f"file://{folder}/store", 0, 0)}
        # Given the class, vLLM starts no process to inspect it.
        (name,) = config["architectures"]
        model = pkgutil.resolve_name(f"{_private.MODELS}.{config['model_type']}:{name}")
        vllm.ModelRegistry.register_model(name, model)
        (folder / "config.json").write_text(json.dumps(config))
        defaults = {
            "dtype": "bfloat16",
            "load_format": "random",
            "skip_tokenizer_init": True,
            "distributed_executor_backend": type("Executor", (_private.Executor,), address),
            "enable_prefix_caching": False,
            "max_model_len": 2 * PROMPT,
            "max_num_batched_tokens": 4 * PROMPT,
            "max_num_seqs": max(BATCHES),
            "kv_cache_memory_bytes": config["num_hidden_layers"] * 48 * 2**20,
            "gpu_memory_utilization": 0.01,  # Only checked to be free, since the cache has its size.
            "compilation_config": {
                "cudagraph_mode": "FULL_DECODE_ONLY",
                "cudagraph_capture_sizes": [*BATCHES],
            },
        }
        self._vocabulary, self._sampling = config["vocab_size"], vllm.SamplingParams
        self.llm = vllm.LLM(str(folder), **defaults | options)

    def _generate(self, batch: int, prompt: int, steps: int) -> tuple[float, list[int]]:
        tokens = torch.randint(self._vocabulary, (batch, prompt), generator=torch.Generator().manual_seed(0))
        prompts = [{"prompt_token_ids": row} for row in tokens.tolist()]
        sampling = self._sampling(temperature=0, max_tokens=steps, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        results = self.llm.generate(prompts, sampling, use_tqdm=False)
        return time.perf_counter() - start, [result.outputs[0].token_ids[0] for result in results]

    def first_tokens(self) -> list[int]:
        return self._generate(max(BATCHES), _SHORT_PROMPT, 1)[1]

    def decode(self, batch: int, steps: int = _TIMED_STEPS) -> float:
        """Tokens a second, without the prompts and the first steps."""
        short, long = (self._generate(batch, _SHORT_PROMPT, _FIRST_STEPS + more)[0] for more in (0, steps))
        return batch * steps / (long - short)

    def prefill(self, prompts: int) -> float:
        """Prompt tokens a second."""
        return prompts * PROMPT / self._generate(prompts, PROMPT, 1)[0]
