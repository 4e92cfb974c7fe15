"""vLLM's real engine in this process, and what it generates."""

import contextlib
import gc
import importlib.util
import os
import tempfile
from unittest import mock

import torch
import torch.distributed as dist

from . import on_cpu  # noqa: F401

# isort: split
import vllm
from vllm.distributed import parallel_state
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.v1.engine.core import EngineCore
from vllm.v1.worker.workspace import init_workspace_manager

from turnout.torch import experts

from .checkpoints import EXPERTS, HIDDEN, VOCABULARY

PROMPTS = [[(7 * i + length) % VOCABULARY for i in range(length)] for length in (3, 9, 21, 40)]
STEPS = 5
TOLERANCE = 0.03  # For `error`. Rounding to bfloat16 makes 0.007 to 0.014, and wrong experts 0.8.

# `VLLM_BATCH_INVARIANT` would replace PyTorch's products with kernels for a GPU.
_INVARIANCE = "determinism" if importlib.util.find_spec("vllm.model_executor.determinism") else "layers"
importlib.import_module(
    f"vllm.model_executor.{_INVARIANCE}.batch_invariant"
).init_batch_invariance = mock.Mock()
EngineCore.shutdown = lambda _: None  # It would end the process group, which the next engine needs.
gc.collect = lambda *_: 0  # Each engine would spend seconds in it.
# vLLM would start a process to inspect each of these.
for name in ("GptOssForCausalLM", "Glm4MoeForCausalLM", "Qwen3MoeForCausalLM"):
    vllm.ModelRegistry.register_model(name, vllm.ModelRegistry.models[name].load_model_cls())


@contextlib.contextmanager
def process_group():
    """On a file store, since the one that vLLM would start listens on every address."""
    with contextlib.ExitStack() as stack:
        if not dist.is_initialized():
            store = f"file://{stack.enter_context(tempfile.TemporaryDirectory())}/store"
            dist.init_process_group("gloo", store, rank=0, world_size=1)
            stack.callback(dist.destroy_process_group)
        rank, size = str(dist.get_rank()), str(dist.get_world_size())
        stack.enter_context(mock.patch.dict(os.environ, RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size))
        stack.callback(vllm.envs.disable_envs_cache)
        stack.callback(setattr, parallel_state, "_WORLD", None)
        stack.callback(parallel_state.destroy_model_parallel)
        yield


@contextlib.contextmanager
def engine(folder, compiled=False, **options):
    """If `compiled`, the model is traced. Inductor would take half a minute for the sampler alone."""
    defaults = {
        "dtype": "bfloat16",
        "skip_tokenizer_init": True,
        "enforce_eager": not compiled,
        "compilation_config": {"custom_ops": ["none"]},
        "distributed_executor_backend": "external_launcher",
        "enable_prefix_caching": False,
        "kv_cache_memory_bytes": 2**22,
        "max_model_len": 64,
        "max_num_batched_tokens": 128,
        "max_num_seqs": 4,
        "max_logprobs": VOCABULARY,
        "seed": 0,
    }
    if hasattr(vllm.config.KernelConfig, "enable_jit_warmup"):  # It would call each of the sampler's kernels.
        defaults["kernel_config"] = {"enable_jit_warmup": False}
    stance = {"force_backend": "eager"} if compiled else {"stance": "force_eager"}
    with process_group(), torch.compiler.set_stance(**stance):
        init_workspace_manager(torch.device("cpu"))  # The GPU's worker does this itself.
        yield vllm.LLM(str(folder), **defaults | options)


def layers_of(llm):
    (model,) = llm.apply_model(lambda model: model)
    return [module for module in model.modules() if isinstance(module, RoutedExperts)]


def generate(llm, prompts=PROMPTS):
    """Each sequence's tokens, and the log-probabilities of the whole vocabulary at each step."""
    sampling = vllm.SamplingParams(temperature=0, max_tokens=STEPS, logprobs=VOCABULARY, detokenize=False)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
    sequences = [[*result.prompt_token_ids, *result.outputs[0].token_ids] for result in results]
    steps = [step for result in results for step in result.outputs[0].logprobs]
    return sequences, [[step[token].logprob for token in range(VOCABULARY)] for step in steps]


@torch.no_grad()
def error(generated, reference):
    """That of the third worst step, since rounding may send a token to another expert."""
    sequences, got = generated
    logits = [reference(torch.tensor([tokens[:-1]])).logits[0, -STEPS:] for tokens in sequences]
    return (torch.tensor(got) - torch.cat(logits).log_softmax(-1)).abs().mean(-1).sort().values[-3].item()


def routed_rows(tokens, dtype=torch.bfloat16, k=2):
    """The arguments of a layer's `forward_modular`."""
    return torch.randn(tokens, HIDDEN).to(dtype), *torch.rand(tokens, EXPERTS).topk(k)


def watch_turnout(stand_in=experts):
    """A mock that records the plug-in's calls of `experts`."""
    return mock.patch("turnout.vllm._method.experts", side_effect=stand_in)
