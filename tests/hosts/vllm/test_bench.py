"""The benchmark's engine, shrunk. Its other side, with vLLM's own kernels, needs a GPU."""

import pytest
import torch

from turnout.vllm import bench
from turnout.vllm._bench_engine import CONFIGS, Engine

from .engines import process_group, watch_turnout

SMALL = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}


def test_random_weights_spread_the_tokens_over_the_experts(tmp_path):
    config = CONFIGS["gpt-oss-20b"] | SMALL | {"num_attention_heads": 1, "num_key_value_heads": 1}
    options = {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
    with process_group(), torch.compiler.set_stance("force_eager"):
        engine = Engine(config, True, tmp_path, **options)
        with watch_turnout() as calls:
            assert len(set(engine.first_tokens())) > 64
            sizes = calls.call_args.args[1].flatten().bincount(minlength=32).float()
            assert sizes.mean() / 4 < sizes.min() <= sizes.max() < 3 * sizes.mean()
            engine.decode(8, steps=2)
            assert len(calls.call_args.args[0]) == 8


@pytest.mark.parametrize(
    ("model", "message"),
    [("mixtral", "the models are"), ("qwen3-30b:0", "positive number"), ("qwen3-30b:49", "has 48 layers")],
)
def test_a_bad_model_is_refused(monkeypatch, capsys, model, message):
    monkeypatch.setattr("sys.argv", ["bench", model])
    with pytest.raises(SystemExit):
        bench.main()
    assert message in capsys.readouterr().err
