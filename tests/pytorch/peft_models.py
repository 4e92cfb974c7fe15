"""Small models with a PEFT adapter on their experts: on turnout, and as PEFT runs them without it."""

import copy

import torch
from peft import LoraConfig, get_peft_model

import turnout.peft  # noqa: F401
from tests.pytorch.hf_checkpoints import load, make_model, write_quantized
from tests.pytorch.test_hf_mxfp4 import load_dequantized, write_checkpoint
from tests.pytorch.test_hf_packed import BLOCK_FP8
from turnout.hf import TurnoutConfig

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


class Checkpoint:
    """`kind` is a model's type, that and a format, or a checkpoint that is stored quantized."""

    def __init__(self, kind, folder):
        torch.manual_seed(0)
        name, _, self.format = kind.partition(" in ")
        self.folder, self.is_packed = folder, bool(self.format) or kind.startswith("stored")
        if kind == "stored gpt_oss":
            self._eager = load_dequantized(write_checkpoint(folder))
        elif kind == "stored gptq":
            self.folder, self._eager = write_quantized(
                folder, "gptq", {"quant_method": "gptq", "group_size": 64}
            )
        elif kind == "stored fp8":
            self.folder, self._eager = write_quantized(folder, "deepseek", BLOCK_FP8)
        else:
            make_model(name).bfloat16().save_pretrained(folder)  # Its values are the same in either type.
            self._eager = load(folder, "eager")
            if self.format:
                self._eager.load_state_dict(self.ours().dequantize().state_dict())

    def ours(self, **options):
        options |= {"quantization_config": TurnoutConfig(self.format)} if self.format else {}
        return load(self.folder, **options)

    def eager(self):
        """With plain experts of the same values."""
        return copy.deepcopy(self._eager)

    def both(self, device="cpu", **options):
        return [adapted(model, **options).to(device) for model in (self.ours(), self.eager())]


def config(**options):
    usual = {"r": 4, "lora_alpha": 2, "init_lora_weights": False}
    return LoraConfig(**usual | {"target_modules": ["q_proj"], "target_parameters": EXPERTS} | options)


def adapted(model, **options):
    torch.manual_seed(1)
    return get_peft_model(model, config(**options))


def trainable(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def tokens_on(device="cpu", rows=3):
    return torch.randint(97, (rows, 11), generator=torch.Generator().manual_seed(2)).to(device)


def step(model, tokens):
    """The logits, and the gradient of every parameter that trains."""
    model.zero_grad()
    output = model.train()(input_ids=tokens, labels=tokens, use_cache=False)
    output.loss.backward()
    return {"logits": output.logits} | {name: p.grad for name, p in trainable(model).items()}


def assert_near(got, want, tolerance=1e-4):
    if isinstance(want, torch.Tensor):
        got, want = {"logits": got}, {"logits": want}
    assert list(got) == list(want)
    for name, reference in want.items():
        assert got[name].shape == reference.shape, name
        assert (got[name] - reference).norm() < tolerance * reference.norm(), name


def assert_alike(ours, eager, device="cpu"):
    assert_near(step(ours, tokens_on(device)), step(eager, tokens_on(device)))
