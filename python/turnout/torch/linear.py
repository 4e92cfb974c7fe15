"""Linear layers with one weight for each group."""

import torch
from torch import Tensor, nn

from turnout._rules.options import check_recipe
from turnout.torch._training import draw_as_linear, main_grad_of, weight_shape
from turnout.torch.gemm import grouped_gemm


class GroupedLinear(nn.Module):
    """`num_groups` linear layers, each for its own run of consecutive rows.

    The parameters are `weight` [num_groups, out_features, in_features] and `bias` [num_groups, out_features],
    initialized as in `torch.nn.Linear`. With `use_main_grad`, the weight's gradient is added to
    `weight.main_grad`, a float32 buffer of the weight's shape that the caller attaches, and `weight.grad`
    stays None. `recipe` is that of `grouped_gemm`; it is no part of the state, and may be set between calls.
    """

    recipe: str | None = None  # Also for a module that was pickled without one.

    def __init__(
        self,
        num_groups: int,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        recipe: str | None = None,
        use_main_grad: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        shape = weight_shape("GroupedLinear", "num_groups", num_groups, in_features, out_features)
        self.num_groups, self.out_features, self.in_features = shape
        check_recipe("GroupedLinear", recipe)
        self.recipe, self.use_main_grad = recipe, use_main_grad
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias: nn.Parameter | None
        self.register_parameter("bias", nn.Parameter(self.weight.new_empty(shape[:2])) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the parameters anew."""
        for parameter in self.parameters(recurse=False):
            draw_as_linear(parameter, self.in_features)

    def forward(self, x: Tensor, group_sizes: Tensor, *, group_offset: int | Tensor = 0) -> Tensor:
        """[rows, in_features] to [rows, out_features]; `grouped_gemm` explains the other arguments."""
        main_grad = main_grad_of(self, "weight") if self.use_main_grad else None
        return grouped_gemm(
            x,
            self.weight.mT,
            group_sizes,
            bias=self.bias,
            group_offset=group_offset,
            recipe=self.recipe,
            main_grad=None if main_grad is None else main_grad.mT,
        )

    def extra_repr(self) -> str:
        return (
            f"num_groups={self.num_groups}, in_features={self.in_features}, "
            f"out_features={self.out_features}, bias={self.bias is not None}"
            + ("" if self.recipe is None else f", recipe={self.recipe!r}")
        )
