"""MaxText's own trainer on a tiny DeepSeek-V3: scanned layers, remat, a balance loss and bias updates."""

import json
import runpy
import shutil
import sys

import numpy as np
import pytest
from maxtext.trainers.pre_train import train

from tests.hosts.maxtext.models import arguments
from turnout.maxtext import _layer

STEPS = 5
SETTINGS = {
    "steps": STEPS,
    "learning_rate": 0.02,
    "base_num_decoder_layers": 3,
    "first_num_dense_layers": 1,
    "q_lora_rank": 8,
    "kv_lora_rank": 8,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8,
    "v_head_dim": 8,
    "moe_use_megatron_seq_aux_loss": True,  # Stock reports the other loss for its first shard alone.
    "enable_checkpointing": True,
    "async_checkpointing": False,
    "checkpoint_period": 2,
}


def command(folder, **settings):
    folder.mkdir(exist_ok=True)
    paths = {"base_output_directory": folder, "metrics_file": folder / "metrics"}
    return ["train", *arguments("deepseek-v3", **SETTINGS, **paths, **settings)]


def losses(folder):
    rows = map(json.loads, (folder / "metrics").read_text().splitlines())
    return [row["learning/loss"] for row in rows]


def test_it_trains_with_stocks_losses_and_resumes_from_its_checkpoint(tmp_path, monkeypatch):
    def on_turnout(folder, **settings):
        traced, original = [], _layer._experts
        with monkeypatch.context() as patch:
            patch.setattr(_layer, "_experts", lambda *given: traced.append(1) or original(*given))
            patch.setattr(sys, "argv", command(folder, **settings))
            with pytest.raises(SystemExit) as stopped:
                runpy.run_module("turnout.maxtext", run_name="__main__")
        assert traced
        assert not stopped.value.code
        return losses(folder)

    train.main(command(tmp_path / "stock"))
    want = losses(tmp_path / "stock")
    assert len(want) == STEPS
    assert want[-1] < want[0] - 0.1

    got = on_turnout(tmp_path / "ring", ici_expert_parallelism=2, use_ring_of_experts=True)
    np.testing.assert_allclose(got, want, rtol=2e-5)

    saved = "tiny/checkpoints/2"
    shutil.copytree(tmp_path / "stock" / saved, tmp_path / "resumed" / saved)
    np.testing.assert_allclose(
        on_turnout(tmp_path / "resumed", ici_tensor_parallelism=2), want[3:], rtol=2e-5
    )
