import re

import pytest
import tokenizers
import torch
import transformers
from peft import PeftModel

from tests.pytorch.hf_checkpoints import load
from tests.pytorch.test_hf_mxfp4 import write_checkpoint
from turnout.cli import main
from turnout.demo import models
from turnout.demo.training import held_out_loss, prepare
from turnout.hf import TurnoutConfig

SMALL = {
    "vocab_size": 8,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


@pytest.fixture
def demo(tmp_path, capsys):
    """Runs the command on a short text, and gives its exit status and what it printed."""
    (tmp_path / "text.txt").write_text("the train takes the left track " * 230)

    def run(*flags):
        status = main(
            [
                "demo",
                str(tmp_path / "text.txt"),
                "--device",
                "cpu",
                "--plot",
                str(tmp_path / "plot.png"),
                *flags,
            ]
        )
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return run


def losses_by_step(output):
    rows = re.findall(r"^ +(\d+)((?: +\d+\.\d+)+)$", output, re.MULTILINE)
    return {int(step): [float(loss) for loss in losses.split()] for step, losses in rows}


def save_tokenizer(folder):
    words = ["the", "train", "takes", "left", "track", "unknown", "start", "end"]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "unknown")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def save_checkpoint(model_type, folder):
    save_tokenizer(folder)
    config = transformers.AutoConfig.for_model(model_type, **SMALL)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def test_training_follows_the_stock_experts_and_the_control_does_not(demo, tmp_path):
    status, output = demo("--steps", "4", "--frozen-control")
    losses = losses_by_step(output)
    assert (status, list(losses)) == (0, [0, 1, 2, 3, 4])
    ours, stock, frozen = losses[4]
    assert ours == pytest.approx(stock, rel=1e-3)
    assert ours < 0.98 * frozen < losses[0][0]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_recipes_train_beside_unquantized_turnout(demo):
    status, output = demo("--steps", "2", "--recipe", "mxfp8,nvfp4", "--recipe", "fp8")
    plain, *quantized = losses_by_step(output)[2]
    assert (status, len({plain, *quantized})) == (0, 4)
    gaps = re.findall(r"(\w+): the final loss is (\S+)% from unquantized turnout's, within (\d)%", output)
    assert [(name, bound) for name, _, bound in gaps] == [("mxfp8", "2"), ("nvfp4", "5"), ("fp8", "2")]
    for (_, gap, _), loss in zip(gaps, quantized, strict=True):
        assert float(gap) == pytest.approx(100 * (loss / plain - 1), abs=0.01)


def test_fine_tuning_a_checkpoint(demo, tmp_path):
    status, output = demo("--steps", "3", "--model", save_checkpoint("granitemoe", tmp_path / "model"))
    losses = losses_by_step(output)
    assert status == 0
    assert losses[3][0] == pytest.approx(losses[3][1], abs=2e-4)
    assert losses[3][0] < losses[0][0]


def test_an_mxfp4_checkpoint_is_dequantized_so_that_its_experts_learn(tmp_path):
    save_tokenizer(write_checkpoint(tmp_path))
    setup = models.pretrained(str(tmp_path), torch.device("cpu"))
    model = setup.load(experts_implementation="turnout", use_kernels=False)
    assert [module.down_proj.requires_grad for module in models.experts_modules(model)] == [True, True]


def test_a_model_without_experts_is_refused(demo, tmp_path):
    status, output = demo("--model", save_checkpoint("llama", tmp_path / "model"))
    assert status == 2
    assert "LlamaForCausalLM has no experts" in output


@pytest.mark.parametrize("kind", ["plain", "nvfp4", "stored"])
def test_lora_saves_the_adapter_that_it_trained(kind, demo, tmp_path):
    (folder := tmp_path / "model").mkdir()
    if kind == "stored":
        save_tokenizer(write_checkpoint(folder))
    else:
        save_checkpoint("granitemoe", folder)
    flags = ["--model", str(folder), "--lora", "2", "--steps", "3", "--adapter", str(tmp_path / "adapter")]
    status, output = demo(*flags, *["--quantize", kind] * (kind == "nvfp4"))
    before, after = map(float, re.search(r"loss went from (\S+) to (\S+)\.\n", output).groups())
    assert status == 0
    assert after < before

    options = {"quantization_config": TurnoutConfig(kind)} if kind == "nvfp4" else {}
    model = PeftModel.from_pretrained(load(folder, **options), tmp_path / "adapter")
    _, setup, corpus = prepare((tmp_path / "text.txt").read_text(), str(folder), "cpu", None, 0)
    assert held_out_loss(model, setup, corpus) == pytest.approx(after, abs=6e-5)
    status, output = demo(*flags)
    assert status == 2
    assert "adapter exists already" in output


def test_lora_on_a_gpu(demo, gpu, tmp_path):
    (tmp_path / "text.txt").write_text("the train takes the left track " * 900)
    save_tokenizer(write_checkpoint(tmp_path))
    flags = ["--model", str(tmp_path), "--lora", "2", "--steps", "10", "--adapter", str(tmp_path / "adapter")]
    status, output = demo(*flags, "--device", "cuda")
    before, after = map(float, re.search(r"loss went from (\S+) to (\S+)\.\n", output).groups())
    assert status == 0
    assert after < before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lora 4", "--lora needs --model"),
        ("--lora 4 --model any --recipe fp8", "neither --recipe"),
        ("--model any --quantize nvfp4", "need --lora"),
    ],
)
def test_flags_that_do_not_go_together(flags, message, demo):
    status, output = demo(*flags.split())
    assert status == 2
    assert message in output
