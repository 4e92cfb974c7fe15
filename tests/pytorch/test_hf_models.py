"""Whole transformers models through turnout, against their own eager experts."""

import copy

import pytest
import torch
import transformers

import turnout.hf  # noqa: F401

SHARED = {
    "vocab_size": 97,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
MODELS = {
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 24},
    "mixtral": {"num_local_experts": 8},
    "olmoe": {"num_experts": 8},
    "gpt_oss": {"num_local_experts": 8, "head_dim": 16},
    "granitemoe": {"num_local_experts": 8},
    "llama4_text": {
        "num_local_experts": 8,
        "intermediate_size_mlp": 24,
        "head_dim": 16,
        "use_qk_norm": False,
    },
    "deepseek_v3": {
        "n_routed_experts": 8,
        "moe_intermediate_size": 24,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 0,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 16,
    },
}


def both_models(name, device):
    """One model twice: with turnout's experts and with its eager ones."""
    config = transformers.AutoConfig.for_model(name, **SHARED, **MODELS[name])
    eager = transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation="eager", attn_implementation="eager"
    )
    for parameter_name, parameter in eager.named_parameters():
        if parameter_name.endswith("proj_bias"):
            torch.nn.init.normal_(parameter)
    ours = copy.deepcopy(eager.to(device))
    ours.set_experts_implementation("turnout")
    assert (ours.config._experts_implementation, eager.config._experts_implementation) == ("turnout", "eager")
    return ours, eager


def logits_and_gradients(model, tokens):
    output = model(input_ids=tokens, labels=tokens, use_cache=False)
    output.loss.backward()
    return {"logits": output.logits, **{name: p.grad for name, p in model.named_parameters()}}


def assert_same_step(ours, eager, device):
    tokens = torch.randint(97, (3, 11), device=device)
    got, want = logits_and_gradients(ours, tokens), logits_and_gradients(eager, tokens)
    for name, reference in want.items():
        assert (got[name] - reference).norm() <= 5e-5 * reference.norm(), name


def generate(model, prompt, **options):
    mask = torch.ones_like(prompt)
    return model.eval().generate(prompt, attention_mask=mask, max_new_tokens=8, do_sample=False, **options)


@pytest.mark.parametrize("name", MODELS)
def test_logits_gradients_and_generated_tokens(name, device):
    ours, eager = both_models(name, device)
    assert_same_step(ours, eager, device)
    prompt = torch.randint(97, (2, 5), device=device)
    assert torch.equal(generate(ours, prompt), generate(eager, prompt))


@pytest.mark.parametrize("act_fn", [torch.nn.SiLU(), torch.nn.Tanh()], ids=["fused", "unfused"])
def test_llama_4_computes_only_the_chosen_experts_and_switches_back(act_fn, device):
    ours, eager = both_models("llama4_text", device)
    rows = []
    for model in (ours, eager):
        experts = model.model.layers[0].feed_forward.experts
        experts.act_fn = act_fn
        experts.register_forward_hook(lambda module, inputs, output: rows.append(len(output)))
    assert_same_step(ours, eager, device)
    ours.set_experts_implementation("eager")
    ours(torch.zeros(3, 11, dtype=torch.long, device=device))
    assert rows == [33, 8 * 33, 8 * 33]


def test_gradient_checkpointing(device):
    ours, eager = both_models("gpt_oss", device)
    ours.gradient_checkpointing_enable()
    assert_same_step(ours.train(), eager, device)


def test_from_pretrained(tmp_path):
    _, eager = both_models("mixtral", "cpu")
    eager.save_pretrained(tmp_path)
    ours = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="turnout")
    assert ours.config._experts_implementation == "turnout"
    assert_same_step(ours, eager, "cpu")


def assert_static_cache_compiles_whole(ours, eager, device):
    """On a GPU the decoding step is also replayed as a CUDA graph."""
    backend = {"backend": "aot_eager", "mode": None} if device.type == "cpu" else {"mode": "reduce-overhead"}
    compile_config = transformers.CompileConfig(fullgraph=True, **backend)
    compile_config._compile_all_devices = True
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    prompt = torch.randint(97, (2, 5), device=device)
    tokens = generate(ours, prompt, cache_implementation="static", compile_config=compile_config)
    assert torch.equal(tokens, generate(eager, prompt))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_generate_with_a_static_cache_compiles_whole(device):
    assert_static_cache_compiles_whole(*both_models("qwen3_moe", device), device)
