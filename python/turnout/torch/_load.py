"""The load of each expert over the microbatches of a step."""

import torch
from torch import Tensor

from turnout.torch import _private
from turnout.torch._operator import Library, Operator, is_real


def _is_recomputing() -> bool:
    """A checkpoint's second forward pass runs inside a backward pass."""
    return bool(_private.current_graph_task_id() != -1)


@Operator
def _unless_recomputing(library: Library, counts: Tensor) -> Tensor:
    """Lets compiled code ask each time it runs. A CUDA graph may replay in either pass, so it counts."""
    if not is_real(library) or (counts.is_cuda and torch.cuda.is_current_stream_capturing()):
        return counts.clone()
    return torch.zeros_like(counts) if _is_recomputing() else counts.clone()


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
        """Count a forward pass, unless it is a checkpoint's second."""
        if torch.compiler.is_compiling():
            self.on(counts.device).add_(_unless_recomputing(counts))
        elif not _is_recomputing():
            self.on(counts.device).add_(counts)
