"""The `quantization_config` of a model whose experts turnout keeps packed."""

from collections.abc import Sequence
from typing import Any

from transformers.quantizers.auto import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from turnout._checkpoints.packing import VERSION
from turnout._quant.formats import FORMATS
from turnout._quant.layout import choose_block

METHOD = "turnout"


@register_quantization_config(METHOD)
class TurnoutConfig(QuantizationConfigMixin):
    """A `quantization_config` that quantizes a model's routed experts while they load, and nothing else.

    The experts are then frozen and run on turnout. The model saves with `save_pretrained`, moves with
    `.to()`, and gets trainable experts back from `dequantize()`.

    Args:
        format: as for `quantize`, such as "nvfp4", "mxfp4", "int4", "mxfp8" or "fp8". None is for a
            checkpoint that is quantized already, and keeps its experts as they are stored.
        block: as for `quantize`, such as (128, 128) for "fp8", or (1, None) for a scale on each row.
        zero_point: as for `quantize`, with "int4".
    """

    def __init__(
        self, format: str | None, *, block: Sequence[int | None] | None = None, zero_point: bool = False
    ) -> None:
        if format is not None or block is not None:
            block = choose_block("TurnoutConfig", format, block)  # type: ignore[arg-type]
        if zero_point and not (format and FORMATS[format].may_have_zero_points):
            raise ValueError(f"TurnoutConfig: zero_point needs int4, got {format}")
        self.zero_point = bool(zero_point)
        self.quant_method = METHOD  # type: ignore[assignment]
        self.version, self.format, self.block = VERSION, format, block and list(block)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        """The reverse of `to_dict`. A version that this release does not know is refused."""
        fields = {name: value for name, value in config_dict.items() if name != "quant_method"}
        if (version := fields.pop("version", VERSION)) != VERSION:
            raise ValueError(
                f"turnout.hf: the model's experts have format version {version!r}, and this turnout reads up "
                f"to {VERSION}"
            )
        return super().from_dict({"format": None} | fields, return_unused_kwargs, **kwargs)


TurnoutConfig.__module__ = "turnout.hf"  # Pickles name the class, and this is the name that stays.
