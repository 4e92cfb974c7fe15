"""The whole layer as a module: router, experts, shared experts and what keeps them balanced."""

from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from turnout._rules.options import Mode, Score, check_recipe
from turnout.torch._load import Load
from turnout.torch._moe_state import ROUTER, MoEState
from turnout.torch._operator import with_shape
from turnout.torch._presets import PRESETS
from turnout.torch._routing import by_token
from turnout.torch._sharding import Sharding
from turnout.torch._training import main_grad_of
from turnout.torch.experts import experts
from turnout.torch.losses import update_bias, z_loss
from turnout.torch.router import Routing, route

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class MoEOutput(NamedTuple):
    """What `MoE` returns with `full_output`. It is flat, as reentrant checkpointing needs."""

    output: Tensor
    """[..., hidden_size]."""
    loss: Tensor
    """The sum of the next two float32 scalars, to be added to the model's loss."""
    balance_loss: Tensor
    z_loss: Tensor
    ids: Tensor
    """This and the next two are the fields of `Routing`."""
    weights: Tensor
    counts: Tensor
    dropped: Tensor
    """An int32 scalar: the slots that this rank dropped for lack of capacity."""


class MoE(MoEState):
    """A Mixture-of-Experts layer, from [..., hidden_size] to the same shape.

    Args:
        hidden_size: d, the width of a token.
        expert_size: n, the inner width of an expert.
        num_experts: E.
        k: The experts that each token goes to.
        score, normalize, scale, num_groups, group_topk, group_score_top: As in `route`.
        router_bias: Give the router's linear layer a trained bias.
        selection_bias: Keep a bias that only steers the choice, and that `update_bias` moves.
        float32_router: Compute the logits in float32, under autocast too.
        router_dtype: `torch.float32` also keeps the router's parameters in float32, whatever `dtype` and
            `.to(dtype)` say.
        track_load: Count each expert's slots for `expert_load`, as a layer with a selection bias does anyway.
        activation, alpha, limit, interleaved, weight_inputs: As in `experts`.
        expert_bias: Give both products of the routed experts a bias.
        shared_size: The inner width of all shared experts together. Every token goes through them.
        shared_gate: Scale their output by the sigmoid of a linear function of the token.
        balance_coeff, z_coeff: The coefficients of `balance_loss` and `z_loss`.
        per_sequence: Balance each sequence of an input [B, Q, hidden_size] by itself.
        recipe: As in `experts`, for the routed and the shared experts but not the router. It is no part of
            the state, and may be set between calls.
        use_main_grad: Add the gradients of the experts' weights, shared ones too, to each parameter's
            `main_grad`, a float32 buffer that the caller attaches. Their `grad` stays None.
        mesh: Spread the routed experts over the P ranks of this one-dimensional mesh. Every parameter is a
            DTensor: `up_weight`, `down_weight` and their biases are sharded by expert, and the others are
            replicated. Each rank passes its own tokens, and the gradients are those of the ranks' mean loss.
        group: The same over a process group, with plain parameters whose gradients are left to the caller.
        mode, capacity_factor: As in `expert_parallel`. They need a `mesh` or a `group`.

    The state is `router_weight` [E, d], `up_weight` [E, 2n, d] (gate first; [E, n, d] without a gate) and
    `down_weight` [E, d, n]. Options add `router_bias` [E], `selection_bias` [E], `up_bias` [E, 2n],
    `down_bias` [E, d], `shared_up_weight` [2s, d], `shared_down_weight` [d, s] and `shared_gate_weight`
    [1, d], where s is `shared_size`.
    """

    recipe: str | None = None  # Also for a module that was pickled without one.

    def __init__(
        self,
        hidden_size: int,
        expert_size: int,
        num_experts: int,
        k: int,
        *,
        score: Score = "softmax_topk",
        normalize: bool = False,
        scale: float = 1.0,
        num_groups: int | None = None,
        group_topk: int | None = None,
        group_score_top: int | None = None,
        router_bias: bool = False,
        selection_bias: bool = False,
        float32_router: bool = False,
        router_dtype: torch.dtype | None = None,
        track_load: bool = False,
        activation: str = "swiglu",
        alpha: float | None = None,
        limit: float | None = None,
        interleaved: bool = False,
        weight_inputs: bool = False,
        expert_bias: bool = False,
        shared_size: int = 0,
        shared_gate: bool = False,
        balance_coeff: float = 0.0,
        per_sequence: bool = False,
        z_coeff: float = 0.0,
        recipe: str | None = None,
        use_main_grad: bool = False,
        mesh: "DeviceMesh | None" = None,
        group: "torch.distributed.ProcessGroup | None" = None,
        mode: Mode | None = None,
        capacity_factor: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, size in [
            ("hidden_size", hidden_size),
            ("expert_size", expert_size),
            ("num_experts", num_experts),
        ]:
            if size < 1:
                raise ValueError(f"MoE: {name} must be positive, got {size}")
        if shared_size < int(shared_gate):
            raise ValueError(
                f"MoE: shared_size must be positive, or 0 without shared_gate, got {shared_size}"
            )
        if router_dtype not in (None, torch.float32):
            raise ValueError(f"MoE: router_dtype must be torch.float32 or None, got {router_dtype}")
        if use_main_grad and mesh is not None:
            raise ValueError(
                "MoE: use_main_grad leaves gradients to the caller, so it needs group=, got mesh="
            )
        self.router_dtype, self.track_load = router_dtype, track_load
        self.hidden_size, self.expert_size, self.num_experts, self.k = (
            hidden_size,
            expert_size,
            num_experts,
            k,
        )
        self.shared_size, self.float32_router, self.use_main_grad = shared_size, float32_router, use_main_grad
        self.balance_coeff, self.per_sequence, self.z_coeff = balance_coeff, per_sequence, z_coeff
        check_recipe("MoE", recipe)
        self.recipe = recipe
        self._weight_inputs = weight_inputs
        self._sharding = Sharding(num_experts, group, mesh, mode, capacity_factor)
        self._routing: dict[str, Any] = {"score": score, "normalize": normalize, "scale": scale}
        self._routing |= {
            "num_groups": num_groups,
            "group_topk": group_topk,
            "group_score_top": group_score_top,
        }
        self._mlp: dict[str, Any] = {"activation": activation, "alpha": alpha, "limit": limit}
        self._mlp["interleaved"] = interleaved

        def parameter(name: str, *shape: int) -> nn.Parameter:
            own_dtype = router_dtype if router_dtype is not None and name in ROUTER else dtype
            return self._sharding.parameter(name, torch.empty(shape, device=device, dtype=own_dtype))

        halves = 2 if "glu" in str(activation) else 1
        local = self._sharding.local_experts
        self.router_weight = parameter("router_weight", num_experts, hidden_size)
        self.router_bias = parameter("router_bias", num_experts) if router_bias else None
        self.up_weight = parameter("up_weight", local, halves * expert_size, hidden_size)
        self.down_weight = parameter("down_weight", local, hidden_size, expert_size)
        self.up_bias = parameter("up_bias", local, halves * expert_size) if expert_bias else None
        self.down_bias = parameter("down_bias", local, hidden_size) if expert_bias else None
        self.shared_up_weight = (
            parameter("shared_up_weight", halves * shared_size, hidden_size) if shared_size else None
        )
        self.shared_down_weight = (
            parameter("shared_down_weight", hidden_size, shared_size) if shared_size else None
        )
        self.shared_gate_weight = parameter("shared_gate_weight", 1, hidden_size) if shared_gate else None
        device = self.router_weight.device
        bias = torch.empty(num_experts, device=device, dtype=torch.float32) if selection_bias else None
        self.register_buffer("selection_bias", bias)
        self.reset_parameters()
        self._check_options(halves)
        self._watch_wrappers()

    @classmethod
    def from_preset(cls, name: str, **overrides: Any) -> Self:
        """The layer of a published model, such as "deepseek-v3". Keywords replace any of its arguments."""
        if name not in PRESETS:
            raise ValueError(f"MoE: the preset must be one of {', '.join(PRESETS)}, got {name!r}")
        return cls(**PRESETS[name] | overrides)

    def reset_parameters(self) -> None:
        """Draw the weights as `torch.nn.Linear` does, and set all biases to zero."""
        for name, parameter in self.named_parameters(recurse=False):
            if name.endswith("_bias"):
                nn.init.zeros_(parameter)
            else:
                self._sharding.draw(name, parameter)
        if self.selection_bias is not None:
            nn.init.zeros_(self.selection_bias)
            self._exact_bias = None
            self.selection_bias = self._float32_bias()
        self._load = Load(self.num_experts, self.router_weight.device)

    def forward(
        self,
        x: Tensor,
        *,
        mask: Tensor | None = None,
        ids: Tensor | None = None,
        weights: Tensor | None = None,
        full_output: bool = False,
    ) -> Tensor | MoEOutput:
        """Apply the layer to x [..., hidden_size].

        Args:
            x: The tokens.
            mask: bool [...], true for real tokens. The others give zeros and count towards nothing.
            ids: int32 or int64 [..., k], to replace the router's choice. It still gives their weights.
            weights: [..., k], with `ids`: replaces the weights too. The router is not run, and has no losses.
            full_output: Return a `MoEOutput`. Training with a loss coefficient needs it.
        """
        if x.dim() == 0 or x.shape[-1] != self.hidden_size:
            raise ValueError(f"MoE: x must have shape [..., {self.hidden_size}], got {list(x.shape)}")
        has_losses = weights is None and (self.balance_coeff != 0 or self.z_coeff != 0)
        if has_losses and not full_output and self.training and torch.is_grad_enabled():
            raise ValueError(
                "MoE: training with balance_coeff or z_coeff needs full_output=True, "
                "and its `loss` added to the model's"
            )
        if mask is not None:
            by_token("MoE", "mask", mask, x)
            if mask.dtype != torch.bool:
                raise TypeError(f"MoE: mask must be bool, got {mask.dtype}")
            x = x.where(mask[..., None], 0)  # A NaN in the padding would reach the router's gradient.

        logits = None
        if weights is None:
            logits = self._logits(x)
            routing = route(logits, self.k, bias=self._float32_bias(), mask=mask, ids=ids, **self._routing)
            if self.training and self._counts_load():
                self._load.add(routing.counts)
        else:
            routing = self._given_routing(x, ids, weights, mask)
        tokens = x.reshape(-1, self.hidden_size)
        routed, dropped = self._routed_experts(
            tokens, routing.ids.reshape(-1, self.k), routing.weights.reshape(-1, self.k)
        )
        if self.shared_size:
            routed = routed + self._shared_experts(tokens)
        output = with_shape(routed, x.shape)
        if not full_output:
            return output
        balance, z = self._losses(x, logits, mask)
        return MoEOutput(
            output,
            balance + z,
            balance,
            z,
            *routing,
            output.new_zeros((), dtype=torch.int32) if dropped is None else dropped,
        )

    @torch.no_grad()
    def update_bias(
        self, rate: float = 1e-3, *, group: "torch.distributed.ProcessGroup | None" = None
    ) -> None:
        """Move the selection bias towards an even load. Call it once for each step of the optimizer.

        The load is that of all forward passes in training mode since the last call, summed over `group`.
        The default spans the layer's own mesh or group and the ranks that FSDP2 shards it over. With other
        data parallelism, pass the group of all ranks that hold this router.
        """
        if self.selection_bias is None:
            raise ValueError("MoE: update_bias needs selection_bias=True, got a layer without one")
        self.selection_bias = bias = self._float32_bias()
        assert bias is not None
        load = self._load.on(bias.device)
        if group is None:
            self._sharding.sum_over_routers(load)
        else:
            torch.distributed.all_reduce(load, group=group)
        bias.copy_(update_bias(bias, load, rate))
        load.zero_()

    def expert_load(self, *, reset: bool = False) -> Tensor:
        """int64 [E]: the slots that the router gave each expert, of this rank's tokens in training mode.

        The count runs from the last `update_bias`, or from the last call with `reset`, which `update_bias`
        then counts from too. It neither communicates nor waits for the device.
        """
        if not self._counts_load():
            raise ValueError("MoE: expert_load needs track_load=True or selection_bias=True, got neither")
        counts = self._load.on(self.router_weight.device)
        load = counts.clone()
        if reset:
            counts.zero_()
        return load

    def extra_repr(self) -> str:
        names = ["hidden_size", "expert_size", "num_experts", "k", "shared_size"]
        sizes = ", ".join(f"{name}={getattr(self, name)}" for name in names)
        recipe = "" if self.recipe is None else f", recipe={self.recipe!r}"
        return f"{sizes}, score={self._routing['score']!r}, activation={self._mlp['activation']!r}{recipe}"

    def _check_options(self, halves: int) -> None:
        """Let the library refuse bad options now, on no tokens, and not at the first forward pass."""
        with torch.device("cpu"):
            ids, weights, _ = route(
                torch.empty(0, self.num_experts, dtype=torch.float32), self.k, **self._routing
            )
            up, down = (torch.empty(1, 1, width, dtype=torch.float32) for width in (halves, 1))
            experts(up.new_empty(0, 1), ids, weights, up, down, **self._mlp)

    def _local(self, name: str) -> Any:
        """A parameter as this rank computes with it, or None if the layer has no such parameter."""
        return self._sharding.local(name, getattr(self, name))

    def _logits(self, x: Tensor) -> Tensor:
        weight, bias = self._local("router_weight"), self._local("router_bias")
        if not self.float32_router and self.router_dtype is None:
            return functional.linear(x, weight, bias)
        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            return functional.linear(x.float(), weight.float(), None if bias is None else bias.float())

    def _given_routing(self, x: Tensor, ids: Tensor | None, weights: Tensor, mask: Tensor | None) -> Routing:
        if ids is None:
            raise ValueError("MoE: weights needs ids, got weights alone")
        by_token("MoE", "weights", weights, x, self.k)
        no_logits = x.new_zeros(()).expand(*x.shape[:-1], self.num_experts)
        ids, _, counts = route(no_logits, self.k, mask=mask, ids=ids)
        return Routing(ids, weights.float().where(ids >= 0, 0), counts)

    def _main_grads(self, prefix: str) -> dict[str, Any]:
        """The keywords of `experts` for the buffers of a pair of weights."""
        names = ["up", "down"] if self.use_main_grad else []
        buffers = {name: main_grad_of(self, f"{prefix}{name}_weight") for name in names}
        return {
            f"main_grad_{name}": _as_stack(buffer) for name, buffer in buffers.items() if buffer is not None
        }

    def _routed_experts(self, tokens: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor | None]:
        return self._sharding.experts(
            tokens,
            ids,
            weights,
            self._local("up_weight").mT,
            self._local("down_weight").mT,
            b_up=self._local("up_bias"),
            b_down=self._local("down_bias"),
            weight_inputs=self._weight_inputs,
            recipe=self.recipe,
            **self._mlp,
            **self._main_grads(""),
        )

    def _shared_experts(self, tokens: Tensor) -> Tensor:
        """As one expert that every token chooses."""
        ids = tokens.new_zeros((tokens.shape[0], 1), dtype=torch.int32)
        if self.shared_gate_weight is None:
            gate = torch.ones_like(ids, dtype=torch.float32)
        else:
            gate = functional.linear(tokens, self._local("shared_gate_weight")).float().sigmoid()
        up, down = _as_stack(self._local("shared_up_weight")), _as_stack(self._local("shared_down_weight"))
        return experts(
            tokens, ids, gate, up, down, recipe=self.recipe, **self._mlp, **self._main_grads("shared_")
        )

    def _losses(self, x: Tensor, logits: Tensor | None, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        balance, z = (x.new_zeros((), dtype=torch.float32) for _ in range(2))
        if logits is not None and self.balance_coeff != 0:
            options = {"score": self._routing["score"], "per_sequence": self.per_sequence}
            balance = self._sharding.balance_loss(logits, self.k, self.balance_coeff, mask, **options)
        if logits is not None and self.z_coeff != 0:
            z = z_loss(logits, coeff=self.z_coeff, mask=mask)
        return balance, z


def _as_stack(weight: Tensor) -> Tensor:
    """[E, out, in] or [out, in] as the [groups, in, out] of `experts`."""
    return weight.mT if weight.dim() == 3 else weight.mT[None]
