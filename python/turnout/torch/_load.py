"""The load of each expert over the microbatches of a step."""

import torch
from torch import Tensor

from turnout.torch import _private


class Load:
    """A running count of slots. It is not a buffer, which DDP would overwrite with that of rank 0."""

    def __init__(self, num_experts: int, device: torch.device) -> None:
        self.counts = torch.zeros(num_experts, dtype=torch.int64, device=device)

    def on(self, device: torch.device) -> Tensor:
        """The counts. They follow lazily, since FSDP and `load_state_dict` move a module unannounced."""
        if self.counts.device != device:
            with torch.inference_mode(False):
                moved = torch.zeros_like(self.counts, device=device) if self.counts.is_meta else self.counts
                self.counts = moved.to(device)
        return self.counts

    def add(self, counts: Tensor) -> None:
        """Count a forward pass, unless it is a checkpoint's second, which runs inside a backward pass.

        A compiled layer cannot tell. It counts every pass twice, and the same experts are above the mean.
        """
        if torch.compiler.is_compiling() or _private.current_graph_task_id() == -1:
            self.on(counts.device).add_(counts)
