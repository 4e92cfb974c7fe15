"""Every name of vLLM's internals that turnout uses. Each is looked up when it is used."""

import contextlib
import functools
import importlib
import importlib.util
import pkgutil
import re
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

LOGGER = "vllm.turnout"  # vLLM prints only what is logged below its own name.

_MOE = "vllm.model_executor.layers.fused_moe"
NAMES = {
    "envs": "vllm.envs",
    "settings": "vllm.envs:environment_variables",
    "platform": "vllm.platforms:current_platform",
    "current_config": "vllm.config:get_current_vllm_config",
    "replace_parameter": "vllm.model_executor.utils:replace_parameter",
    "Layer": f"{_MOE}.routed_experts:RoutedExperts",
    "choose_method": f"{_MOE}.routed_experts:RoutedExperts._get_quant_method",
    "routing_tables": f"{_MOE}.routed_experts:RoutedExperts._expert_routing_tables",
    "MethodBase": f"{_MOE}.fused_moe_method_base:FusedMoEMethodBase",
    "UNQUANTIZED": f"{_MOE}.config:FUSED_MOE_UNQUANTIZED_CONFIG",
    "make_exchange": f"{_MOE}.all2all_utils:maybe_make_prepare_finalize",
    "NoExchange": f"{_MOE}.prepare_finalize.no_dp_ep:MoEPrepareAndFinalizeNoDPEPModular",
    "Kernel": f"{_MOE}.modular_kernel:FusedMoEKernel",
    "ExpertsBase": f"{_MOE}.modular_kernel:FusedMoEExpertsModular",
    "RowFormat": f"{_MOE}.modular_kernel:FusedMoEActivationFormat",
    "AlreadySummed": f"{_MOE}.topk_weight_and_reduce:TopKWeightAndReduceNoOP",
    "ExchangeSums": f"{_MOE}.topk_weight_and_reduce:TopKWeightAndReduceDelegate",
    "TopKRouter": f"{_MOE}.router.fused_topk_router:FusedTopKRouter",
    "compute_routing": f"{_MOE}.router.fused_topk_router:FusedTopKRouter._compute_routing",
    "top_k": "vllm._custom_ops:topk_softmax",
    # For the benchmark.
    "Executor": "vllm.v1.executor.uniproc_executor:UniProcExecutor",
    "executor_address": "vllm.v1.executor.uniproc_executor:UniProcExecutor._distributed_args",
    "DummyLoader": "vllm.model_executor.model_loader.dummy_loader:DummyModelLoader",
    "register_loader": "vllm.model_executor.model_loader:register_model_loader",
}

LOADED_BIASES = "_loaded_expert_biases"  # Of a layer, in later releases: the names that a checkpoint has.
MODELS = "vllm.model_executor.models"
_QUANTIZATION = "vllm.model_executor.layers.quantization"
_COMPRESSED = f"{_QUANTIZATION}.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
# The modules of the methods in `_formats.py`. No release has them all.
METHOD_MODULES = (
    f"{_MOE}.unquantized_fused_moe_method",
    *(
        f"{_QUANTIZATION}.{name}"
        for name in ("fp8", "mxfp4", "modelopt", "auto_gptq", "auto_awq", "moe_wna16")
    ),
    *(f"{_COMPRESSED}_{name}" for name in ("w8a8_fp8", "w8a8_mxfp8", "w4a4_mxfp4", "w4a4_nvfp4")),
    *(f"{_COMPRESSED}_{name}" for name in ("wna16", "wna16_marlin")),
)
_KERNEL_CHOICE = re.compile(r"select_\w+_moe_backend")


def missing() -> list[str]:
    """The names that the installed release lacks."""
    gone = []
    for path in NAMES.values():
        try:
            pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            gone.append(path)
    return gone


def wrap_choice_of_method(wrapper: Callable[..., Any]) -> None:
    """Has each layer call `wrapper(layer, vllm_method)`, where `vllm_method()` makes what vLLM would use.

    vLLM's extension point, `register_oot`, replaces one class by its exact name, so it would miss the
    subclasses that models such as GPT-OSS define.
    """
    original = __getattr__("choose_method")

    @functools.wraps(original)
    def wrapped(layer: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(layer, functools.partial(original, layer, *args, **kwargs))

    setattr(__getattr__("Layer"), original.__name__, wrapped)


@contextlib.contextmanager
def without_kernels() -> Iterator[None]:
    """Methods made in here choose no kernel, so they neither fail without one nor lay weights out for it."""
    with contextlib.ExitStack() as patches:
        for module in map(importlib.import_module, filter(importlib.util.find_spec, METHOD_MODULES)):
            for name in filter(_KERNEL_CHOICE.fullmatch, dir(module)):
                patches.enter_context(mock.patch.object(module, name, return_value=(None, None)))
        yield


_resolve = functools.cache(pkgutil.resolve_name)


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(name)
    return _resolve(NAMES[name])
