"""The compiled operations of the CPU's model runner in the newest vLLM, for greedy sampling with no drafts.

`requests` has each sequence's row in the runner's state, and `starts` where its tokens start in the batch.
"""

import torch


def _sequences(requests, starts):
    return [(i, request, slice(*starts[i : i + 2].tolist())) for i, request in enumerate(requests.tolist())]


def gather_block_table_cpu(table, out, requests, *_):
    out[: len(requests)] = table[requests]


def compute_slot_mapping_cpu(table, slots, requests, starts, positions, block, enabled, padding):
    slots.fill_(padding)
    for _, request, rows in _sequences(requests, starts):
        slots[rows] = table[request, positions[rows] // block] * block + positions[rows] % block


def prepare_prefill_inputs_cpu(tokens, next_tokens, requests, starts, all_tokens, prompt_lengths, computed):
    for _, request, rows in _sequences(requests, starts):
        if computed[request] < prompt_lengths[request]:
            tokens[rows] = all_tokens[request, computed[request] :][: rows.stop - rows.start]


def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    lengths.zero_()
    for i, request, rows in _sequences(requests, starts):
        lengths[i] = computed[request] + rows.stop - rows.start
        positions[rows] = torch.arange(computed[request], lengths[i])


def combine_sampled_and_draft_tokens_cpu(tokens, requests, sampled, starts, lengths, prompt_lengths, *_):
    for i, request, rows in _sequences(requests, starts):
        if lengths[i] > prompt_lengths[request]:
            tokens[rows] = sampled[request]
    return starts[1 : len(requests) + 1].long() - 1


def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


def post_update_cpu(requests, computed, last, _, sampled, counts, rejected, starts, all_tokens, lengths):
    for i, request, rows in _sequences(requests, starts):
        computed[request] += rows.stop - rows.start
        if counts[i]:
            last[request] = all_tokens[request, lengths[request]] = sampled[i, 0]
            lengths[request] += 1
