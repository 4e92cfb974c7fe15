"""The real engine on each format, against transformers on the same values."""

import pytest
import torch

from turnout.torch import Quantized, experts

from .checkpoints import CASES, EXPERTS, LAYERS
from .engines import STEPS, TOLERANCE, engine, error, generate, layers_of, routed_rows, watch_turnout


def storages(w):
    if isinstance(w, tuple):
        return storages(w[0]) | storages(w[1])
    tensors = vars(w.row).values() if isinstance(w, Quantized) else [w]
    return {t.untyped_storage().data_ptr() for t in tensors if t is not None}


@pytest.mark.parametrize(
    ("case", "dtype"),
    [*((case, "bfloat16") for case in CASES), ("plain", "float16"), ("fp8_blocks", "float16")],
)
@torch.no_grad()
def test_the_engine_matches_transformers(checkpoint, case, dtype):
    folder, reference = checkpoint(case)
    with engine(folder, dtype=dtype) as llm:
        with watch_turnout() as calls:
            assert error(generate(llm), reference) < TOLERANCE
        assert calls.call_count == LAYERS * STEPS
        with watch_turnout(
            lambda x, ids, *rest, **options: experts(x, (ids + 1) % EXPERTS, *rest, **options)
        ):
            assert error(generate(llm), reference) > 10 * TOLERANCE

        layer = layers_of(llm)[-1]
        *_, w_up, w_down = calls.call_args.args
        assert getattr(w_down, "format", None) == CASES[case].format
        assert storages((w_up, w_down)) <= {p.untyped_storage().data_ptr() for p in layer.parameters()}

        x, weights, ids = routed_rows(50, getattr(torch, dtype))
        want = reference.model.layers[-1].mlp.experts(x.float(), ids, weights)
        assert (layer.forward_modular(x, weights, ids) - want).norm() < 2**-7 * want.norm()


@pytest.mark.parametrize("case", ["gptq", "awq"])
def test_int4_through_the_method_for_odd_shapes(checkpoint, monkeypatch, case):
    module = f"vllm.model_executor.layers.quantization.auto_{case}"
    monkeypatch.setattr(f"{module}.check_moe_marlin_supports_layer", lambda *_, **__: False)
    monkeypatch.setattr(
        "vllm.model_executor.layers.quantization.auto_awq.AutoAWQConfig.get_min_capability", lambda: -1
    )
    folder, reference = checkpoint(case)
    with engine(folder) as llm, watch_turnout() as calls:
        assert type(layers_of(llm)[0].quant_method).__name__ == "MoeWNA16Method"
        assert error(generate(llm), reference) < TOLERANCE
        assert calls.call_count == LAYERS * STEPS


@pytest.mark.parametrize("case", ["shared_expert", "gpt_oss_mxfp4"])
def test_a_compiled_model(checkpoint, case):
    folder, reference = checkpoint(case)
    with engine(folder, compiled=True) as llm:
        assert error(generate(llm), reference) < TOLERANCE
        with torch.profiler.profile() as profile:
            generate(llm)
    assert sum(event.name == "turnout::experts" for event in profile.events()) == LAYERS * STEPS


@pytest.mark.parametrize("invariant", ["0", "1"])
def test_block_fp8_quantizes_the_rows_of_large_batches_on_hopper(checkpoint, monkeypatch, invariant):
    monkeypatch.setattr("turnout.vllm._method._has_fp8_products", lambda: True)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", invariant)
    folder, reference = checkpoint("fp8_blocks")
    with engine(folder) as llm, watch_turnout() as calls, torch.no_grad():
        for tokens in (8, 1000):
            x, weights, ids = routed_rows(tokens)
            want = reference.model.layers[0].mlp.experts(x.float(), ids, weights)
            assert (layers_of(llm)[0].forward_modular(x, weights, ids) - want).norm() < 0.06 * want.norm()
    recipes = [call.kwargs.get("recipe") for call in calls.call_args_list]
    assert recipes == [None, None if invariant == "1" else "fp8_block"]
