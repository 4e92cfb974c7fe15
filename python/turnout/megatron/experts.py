"""The routed experts of Megatron-Core's `MoELayer`."""

import re
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.tensor_parallel import get_cuda_rng_tracker, get_expert_parallel_rng_tracker_name
from megatron.core.transformer.module import MegatronModule
from torch import Tensor, nn

from turnout._rules.options import check_recipe
from turnout.megatron import _config
from turnout.megatron._delay import Pending, with_delayed_parameters
from turnout.megatron._shards import Shards
from turnout.te.pytorch._main_grad import into_main_grad, is_under_megatron_fsdp
from turnout.torch import sorted_experts
from turnout.torch._framework_product import framework_grouped_gemm, prefers_framework

_NAME = "turnout.megatron.Experts"
_LINEARS = ("linear_fc1", "linear_fc2")
_Linear = tuple[Tensor, Tensor | None]  # A weight [E, in, out] and its bias.


class _Projection(nn.Module):
    """This rank's `weight` [E, out, in] and `bias` [E, out] of all local experts.

    Ranks divide an expert's axis `tp_axis`, in each of the `halves` of its outputs (gates, then ups).
    """

    def __init__(self, config: Any, shape: tuple[int, int, int], tp_axis: int, halves: int) -> None:
        super().__init__()
        self.tp_axis, self.halves = tp_axis, halves
        device = "cpu" if config.use_cpu_initialization else torch.cuda.current_device()
        self.weight = nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=device))
        self.bias: nn.Parameter | None
        has_bias = config.add_bias_linear
        self.register_parameter("bias", nn.Parameter(self.weight.new_zeros(shape[:2])) if has_bias else None)
        for kind, parameter in self.named_parameters():
            axis = self.divided_axis(kind)
            vars(parameter).update(
                allreduce=not _config.has_own_data_parallel_group(config),
                tensor_model_parallel=axis is not None,
                partition_dim=-1 if axis is None else 1 + axis,
                partition_stride=halves,
            )

    def divided_axis(self, kind: str) -> int | None:
        return None if kind == "bias" and self.tp_axis == 1 else self.tp_axis

    def forward(self) -> tuple[Tensor, Tensor | None]:
        """With `overlap_param_gather`, Megatron waits for a module's parameters when it is called."""
        return self.weight, self.bias


class Experts(MegatronModule):  # type: ignore[misc]
    """Takes the place of `TEGroupedMLP` or `SequentialMLP`, and shares their sharded checkpoints.

    The parameters are `linear_fc1.weight` [E, 2n, d] (or [E, n, d] with no gate), `linear_fc2.weight`
    [E, d, n] and their biases, for the local experts and this rank's part of n.

    Args:
        recipe: that of `turnout.torch.experts`, or None for none. By default the config's `fp8` or `fp4`.
        use_main_grad: the products add the weights' gradients to `main_grad` themselves. By default the
            config's `gradient_accumulation_fusion`.
    """

    def __init__(
        self,
        num_local_experts: int,
        config: Any,
        *,
        pg_collection: Any,
        name: str | None = None,
        recipe: str | None = "config",
        use_main_grad: bool | None = None,
    ) -> None:
        super().__init__(config=config)
        _config.check_config(config)
        self.num_local_experts = num_local_experts
        self.ep_group, self.tp_group = pg_collection.ep, pg_collection.expt_tp
        self.dp_group = pg_collection.expt_dp
        self.recipe = _config.recipe_of(config) if recipe == "config" else recipe
        check_recipe(_NAME, self.recipe)
        self.use_main_grad = config.gradient_accumulation_fusion if use_main_grad is None else use_main_grad
        self._activation = _config.activation_options(config)
        self._pending: Pending | None = deque() if _config.delays_wgrad(config) else None

        width, remainder = divmod(config.moe_ffn_hidden_size, self.tp_group.size())
        if remainder:
            raise ValueError(
                f"{_NAME}: moe_ffn_hidden_size must be a multiple of the {self.tp_group.size()} ranks of "
                f"expert tensor parallelism, got {config.moe_ffn_hidden_size}"
            )
        hidden, halves = config.moe_latent_size or config.hidden_size, 2 if config.gated_linear_unit else 1
        self._run_length = getattr(config, "moe_mlp_glu_interleave_size", None) if halves == 2 else None
        if self._run_length is not None and width % self._run_length:
            raise ValueError(
                f"{_NAME}: moe_mlp_glu_interleave_size must divide a rank's width {width}, "
                f"got {self._run_length}"
            )
        self.linear_fc1 = _Projection(config, (num_local_experts, halves * width, hidden), 0, halves)
        self.linear_fc2 = _Projection(config, (num_local_experts, hidden, width), 1, 1)
        if config.perform_initialization:
            for expert in range(num_local_experts):
                self._draw(self.linear_fc1, expert, config.init_method)
                self._draw(self.linear_fc2, expert, config.output_layer_init_method)

    @torch.no_grad()
    def _draw(self, projection: _Projection, expert: int, init_method: Callable[[Tensor], Any]) -> None:
        """As Megatron's own experts draw: a rank's part on the GPU, and the whole matrix on the CPU."""
        weight, axis, ranks = projection.weight[expert], projection.tp_axis, self.tp_group.size()
        if not self.config.use_cpu_initialization:
            with get_cuda_rng_tracker().fork(get_expert_parallel_rng_tracker_name()):
                init_method(weight)
            return
        whole = torch.empty([length * (ranks if i == axis else 1) for i, length in enumerate(weight.shape)])
        init_method(whole)
        weight.copy_(
            torch.cat(whole.chunk(projection.halves * ranks, axis)[self.tp_group.rank() :: ranks], axis)
        )

    def forward(
        self, permuted_local_hidden_states: Tensor, tokens_per_expert: Tensor, permuted_probs: Tensor
    ) -> tuple[Tensor, None]:
        """Rows [R, d] that are sorted by expert, each expert's count, and each row's weight [R].

        Counts that are on the rows' device are never read by the host.
        """
        rows, config = permuted_local_hidden_states, self.config
        if config.overlap_moe_expert_parallel_comm and (config.fp8 or config.fp4):
            rows = rows.clone()  # That schedule frees them, since TransformerEngine keeps a quantized copy.
        sizes = torch.as_tensor(tokens_per_expert).to(rows.device, torch.int64, non_blocking=True)
        probs = permuted_probs.float() if permuted_probs.dtype == torch.float64 else permuted_probs
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        if self._pending is None or not trained or not torch.is_grad_enabled():
            return self._multiply(rows, sizes, probs), None
        return with_delayed_parameters(self._multiply, trained, self._pending, rows, sizes, probs), None

    def _multiply(self, rows: Tensor, sizes: Tensor, probs: Tensor) -> Tensor:
        (w_up, b_up), (w_down, b_down) = self.linear_fc1(), self.linear_fc2()
        if is_under_megatron_fsdp(w_up):  # It knows experts by their class, and would average different ones.
            raise NotImplementedError(f"{_NAME}: Megatron-FSDP is unsupported; use the distributed optimizer")
        main_grad_up = main_grad_down = None
        if self.use_main_grad:
            w_up, main_grad_up = into_main_grad(_NAME, w_up)
            w_down, main_grad_down = into_main_grad(_NAME, w_down)
        if self._run_length is not None:
            w_up, main_grad_up = self._gates_first(w_up, self._run_length), None
            b_up = None if b_up is None else self._gates_first(b_up, self._run_length)
        if b_down is not None and (ranks := self.tp_group.size()) > 1:
            # The dispatcher sums the ranks' results, but nothing sums their copies' gradients.
            b_down = b_down.detach() / ranks + (b_down - b_down.detach())
        if self.recipe is None and prefers_framework(rows, rows.shape[0], w_up.mT, w_down.mT):
            return self._on_framework(rows, sizes, probs[:, None], (w_up.mT, b_up), (w_down.mT, b_down))
        out: Tensor = sorted_experts(
            rows,
            sizes,
            w_up.mT,
            w_down.mT,
            row_weights=probs,
            b_up=b_up,
            b_down=b_down,
            recipe=self.recipe,
            main_grad_up=None if main_grad_up is None else main_grad_up.mT,
            main_grad_down=None if main_grad_down is None else main_grad_down.mT,
            **self._activation,
        )
        return out

    def _on_framework(self, rows: Tensor, sizes: Tensor, probs: Tensor, up: _Linear, down: _Linear) -> Tensor:
        if weighs_inputs := self.config.moe_apply_probs_on_input:
            rows = (rows * probs).to(rows.dtype)
        hidden = _config.activate(self.config, framework_grouped_gemm(rows, up[0], sizes, bias=up[1]))
        out = framework_grouped_gemm(hidden, down[0], sizes, bias=down[1])
        return out if weighs_inputs else (out * probs).to(out.dtype)

    @staticmethod
    def _gates_first(interleaved: Tensor, run_length: int) -> Tensor:
        return torch.unflatten(interleaved, 1, (-1, 2, run_length)).transpose(1, 2).flatten(1, 3)

    def backward_dw(self) -> None:
        """Compute the oldest gradients of the parameters that the config has delayed, if there are any."""
        if self._pending:
            self._pending.popleft()()

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[Any, ...] = (), metadata: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """The same keys and global shapes as Megatron's own experts give."""
        count, first = self.num_local_experts, self.ep_group.rank() * self.num_local_experts
        shards = Shards(
            prefix=prefix,
            offsets=tuple(sharded_offsets),
            singleton=(metadata or {}).get("singleton_local_shards", False),
            experts=range(first, first + count),
            total_experts=count * self.ep_group.size(),
            tp_rank=self.tp_group.rank(),
            tp_size=self.tp_group.size(),
            dp_rank=self.dp_group.rank(),
        )
        state = {}
        for linear in _LINEARS:
            projection = getattr(self, linear)
            for kind, parameter in projection.named_parameters():
                name, axis = f"{linear}.{kind}", projection.divided_axis(kind)
                state[prefix + name] = shards.tensor(name, parameter, axis, projection.halves)
            state |= shards.extra_states(linear)
        return state

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Also takes the keys of Megatron's own experts. `state` is PyTorch's copy of the caller's."""
        for key in [key for key in state if key.startswith(prefix) and re.search(r"\._extra_state\d*$", key)]:
            del state[key]
        for name, _ in self.named_parameters():
            for pattern in ("local_experts.{expert}.{name}", "{name}{expert}"):
                keys = [prefix + pattern.format(expert=e, name=name) for e in range(self.num_local_experts)]
                if prefix + name not in state and all(key in state for key in keys):
                    state[prefix + name] = torch.stack([state.pop(key) for key in keys])
        super()._load_from_state_dict(state, prefix, *rest)

    def extra_repr(self) -> str:
        return f"num_local_experts={self.num_local_experts}, recipe={self.recipe!r}"
