"""Every private name of PyTorch that turnout uses, as an attribute of this module.

Each is looked up when first used, so one that a later release lacks breaks only what needs it.
"""

import pkgutil
from typing import Any

from torch.autograd import forward_ad

NAMES = {
    "any_autocast_enabled": "torch._C:_is_any_autocast_enabled",
    "assert_async": "torch:_assert_async",
    "base_of_view": "torch:Tensor._base.__get__",
    "current_autograd_node": "torch._C:_current_autograd_node",
    "current_cuda_device": "torch._C:_cuda_getDevice",
    "current_graph_task_id": "torch._C:_current_graph_task_id",
    "disable_current_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "disable_dynamo": "torch._compile:_disable_dynamo",  # The public form imports the compiler at once.
    "disabled_torch_function": "torch._C:_disabled_torch_function_impl",
    "dispatch_modes": "torch._C:_len_torch_dispatch_stack",
    "empty_strided_cpu": "torch._C:_dynamo.guards._empty_strided_cpu",
    "empty_strided_cuda": "torch._C:_dynamo.guards._empty_strided_cuda",
    "foreach_add_": "torch:_foreach_add_",
    "foreach_copy_": "torch:_foreach_copy_",
    "forward_grad_enabled": "torch._C:_is_fwd_grad_enabled",
    "grouped_mm": "torch:_grouped_mm",
    "has_storage": "torch._C:_has_storage",
    "in_functorch": "torch._C:_are_functorch_transforms_active",
    "in_jit_trace": "torch._C:_is_tracing",
    "is_whole_backward": "torch.autograd:_is_checkpoint_valid",
    "is_deterministic": "torch._C:_get_deterministic_algorithms",
    "keeps_graph": "torch._C:_autograd._get_current_graph_task_keep_graph",
    "make_wrapper_subclass": "torch:Tensor._make_wrapper_subclass",
    "memory_snapshot": "torch.cuda.memory:_snapshot",
    "pytree": "torch.utils._pytree",
    "record_memory_history": "torch.cuda.memory:_record_memory_history",
    "saved_tensors_hooks": "torch._C:_autograd._top_saved_tensors_default_hooks",
    "set_deterministic": "torch._C:_set_deterministic_algorithms",
    "unsafe_view": "torch:ops.aten._unsafe_view.default",
    "version_of": "torch:Tensor._version.__get__",
    "will_execute": "torch._C:_will_engine_execute_node",
}


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(name)
    found = globals()[name] = pkgutil.resolve_name(NAMES[name])
    return found


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0
