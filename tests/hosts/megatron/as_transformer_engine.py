"""Megatron's wrappers of TransformerEngine, on `turnout.te` and on mocks of what that lacks."""

import functools
import importlib.util
import sys
from unittest import mock

from megatron.core import utils
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.experts import TEGroupedMLP
from megatron.core.transformer.spec_utils import ModuleSpec
from packaging.version import Version

import turnout.te.pytorch as te
from turnout.te.common import recipe


class _Engine(mock.MagicMock):
    """Megatron derives classes from TransformerEngine's, so those must be real ones."""

    def _get_child_mock(self, **options):
        name = options.get("name") or ""
        return type(name, (), {}) if name[:1].isupper() and "Manager" not in name else _Engine(**options)


@functools.cache
def _wrappers():
    """A second copy of Megatron's module, which leaves the one that found no TransformerEngine as it is."""
    engine = _Engine()
    engine.pytorch.GroupedLinear, engine.common.recipe = te.GroupedLinear, recipe
    engine.pytorch.fp8.FP8GlobalStateManager.is_fp8_enabled.return_value = False
    engine.pytorch.fp8.FP8GlobalStateManager.quantization_state.autocast_depth = 0
    modules = {"transformer_engine": engine, "transformer_engine.pytorch.fp8": engine.pytorch.fp8}
    for name in ("distributed", "attention", "attention.rope"):
        modules[f"transformer_engine.pytorch.{name}"] = mock.MagicMock()
    modules["transformer_engine.pytorch.router"] = te.router
    modules["transformer_engine.pytorch.permutation"] = te.permutation
    spec = importlib.util.find_spec("megatron.core.extensions.transformer_engine")
    module = importlib.util.module_from_spec(spec)
    utils.get_te_version = lambda: Version("2.21.0")
    with mock.patch.dict(sys.modules, modules):
        spec.loader.exec_module(module)
    extra = module._get_extra_te_kwargs
    module._get_extra_te_kwargs = lambda config: extra(config) | {"device": "cpu"}
    return module


def fused_functions_on_turnout():
    """A context in which Megatron finds the router's and the permutations' functions."""
    names = [name for name in vars(_wrappers()) if name.startswith("fused_")]
    found = {name: getattr(_wrappers(), name) for name in names}
    return mock.patch.multiple(moe_utils, create=True, HAVE_TE=True, te_general_gemm=None, **found)


def grouped_mlp_on_turnout():
    wrappers = _wrappers()
    linears = MLPSubmodules(
        linear_fc1=wrappers.TEColumnParallelGroupedLinear, linear_fc2=wrappers.TERowParallelGroupedLinear
    )
    return ModuleSpec(module=TEGroupedMLP, submodules=linears)
