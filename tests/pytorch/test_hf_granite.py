"""A released checkpoint, of 2.7 GB, which the first run downloads."""

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from tests.pytorch.hf_checkpoints import experts_weights, load
from turnout.hf import TurnoutConfig

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.fixture(scope="module")
def granite():
    """Its folder and a prompt."""
    try:
        folder = snapshot_download(NAME)
    except OSError as error:
        pytest.skip(f"the download was refused: {error}")
    prompt = transformers.AutoTokenizer.from_pretrained(folder)(
        "The capital of France is", return_tensors="pt"
    )
    return folder, prompt.input_ids


@torch.no_grad()
def test_its_logits_are_those_of_its_eager_experts(granite):
    folder, prompt = granite
    model = load(folder, "turnout")
    got = model(prompt).logits
    model.set_experts_implementation("eager")
    want = model(prompt).logits
    assert 0 < (got - want).norm() < 1e-5 * want.norm()


@torch.no_grad()
def test_with_4_bit_experts_it_still_knows_the_answer(granite):
    folder, prompt = granite
    model = load(folder, None, torch.bfloat16, quantization_config=TurnoutConfig("nvfp4"))
    assert sum(p.nbytes for p in experts_weights(model).values()) < 0.57 * 24 * 32 * 3 * 1024 * 512
    tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=2, do_sample=False)
    assert "Paris" in transformers.AutoTokenizer.from_pretrained(folder).decode(tokens[0])
