"""Whether turnout takes a layer. That is settled before its weights exist, and so before any request."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch

from turnout.torch import experts
from turnout.vllm import _private
from turnout.vllm._activations import activation_options
from turnout.vllm._formats import Unsupported, storage_of
from turnout.vllm._method import make_method
from turnout.vllm._storage import GptOssStorage, Storage

_log = logging.getLogger(_private.LOGGER)

# The subclasses among these differ only in how they read a checkpoint.
_LAYERS = ("RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts", "DbrxExperts")
_EXCHANGES = ("allgather_reducescatter", "deepep_high_throughput", "deepep_low_latency")


@functools.cache
def _check_device(dtype: torch.dtype) -> None:
    platform = _private.platform
    if not (platform.is_cuda() or platform.is_cpu()):
        raise Unsupported(f"turnout does not run on {platform.device_name}")
    w = torch.zeros(1, 16, 16, dtype=dtype, device=platform.device_type)
    try:
        experts(w[0], w[0, :, :1].int(), w[0, :, :1], w, w, activation="relu")
    except (RuntimeError, TypeError, ValueError) as error:
        raise Unsupported(f"turnout does not run here: {error}") from error


def _check_engine(moe: Any) -> None:
    parallel = moe.moe_parallel_config
    if moe.moe_backend != "auto":
        raise Unsupported(f"--moe-backend asks for {moe.moe_backend}")
    if moe.is_lora_enabled:
        raise Unsupported("vLLM applies LoRA adapters inside its own kernels")
    if _private.current_config().parallel_config.enable_elastic_ep:
        raise Unsupported("elastic expert parallelism rebuilds vLLM's own kernels")
    exchanges = parallel.use_all2all_kernels or parallel.all2all_backend == "passthrough"
    if exchanges and parallel.all2all_backend not in _EXCHANGES:
        raise Unsupported(f"turnout does not take rows from the all-to-all {parallel.all2all_backend}")


def _check_weights(moe: Any, storage: Storage, options: dict[str, Any]) -> None:
    if storage.gated_only and not moe.is_act_and_mul:
        raise Unsupported(f"vLLM stores {storage.format} weights for gated activations only")
    if storage.scales_halves and options.get("interleaved"):
        raise Unsupported("its gates are interleaved, and have a scale of their own")
    if storage.transposed and moe.moe_parallel_config.enable_eplb:
        raise Unsupported("vLLM's load balancer cannot move weights with turnout's strides")
    sizes = moe.hidden_dim, moe.intermediate_size_per_partition
    if not isinstance(storage, GptOssStorage) and any(size % storage.block_length for size in sizes):
        raise Unsupported(f"its widths on this rank, {sizes}, are not whole blocks of {storage.block_length}")


def _our_method(layer: Any, vllm_method: Callable[[], Any]) -> Any:
    if type(layer).__name__ not in _LAYERS:
        raise Unsupported(f"turnout does not know what {type(layer).__name__} computes")
    _check_engine(layer.moe_config)
    _check_device(layer.moe_config.in_dtype)
    if layer.params_dtype != layer.moe_config.in_dtype:
        raise Unsupported(f"its weights are {layer.params_dtype} and its rows {layer.moe_config.in_dtype}")
    options = activation_options(layer)
    try:
        with _private.without_kernels():
            stock = vllm_method()
    except Exception as error:  # If the fault is the model's, vLLM raises it again.
        raise Unsupported(f"its method needs a kernel of vLLM's: {error!r}") from error
    storage = storage_of(stock)
    _check_weights(layer.moe_config, storage, options)
    _announce(storage.format or str(layer.params_dtype).removeprefix("torch."))
    return make_method(stock, storage, options)


@functools.cache
def _announce(format: str) -> None:
    _log.info("turnout: serving %s experts", format)


def choose_method(layer: Any, vllm_method: Callable[[], Any]) -> Any:
    try:
        return _our_method(layer, vllm_method)
    except Unsupported as reason:
        _log.warning("turnout: %s stays with vLLM, because %s", layer.layer_name, reason)
    return vllm_method()
