"""Importing this module has PEFT's LoRA run inside turnout's experts, as their `lora_up` and `lora_down`.

    import turnout.peft
    model = AutoModelForCausalLM.from_pretrained(name, experts_implementation="turnout")
    model = get_peft_model(model, LoraConfig(target_parameters=["experts.gate_up_proj", "experts.down_proj"]))

The experts may be plain or packed. The adapter remains PEFT's own, with the same parameters and files. This
imports `turnout.hf` too, and changes nothing for a model whose experts do not run on turnout.
"""

from turnout.peft import _forward, _packed

__all__: list[str] = []

_forward.register()
_packed.register()
