"""Plain torch for the few ops that vLLM has only in C++. They route, sum, scan and activate: none sees a LoRA weight.

Each takes the arguments of the op that it stands for, and like it writes into the tensors that it is given.
"""

import torch
from torch.nn import functional


def _sort_into_blocks(experts, block_size, slots, block_experts):
    """Lists the (token, choice) pairs expert by expert, each padded to whole blocks. Returns the slots used.

    `experts` has one entry for each pair, which is negative for a pair to leave out.
    """
    slots.fill_(len(experts))  # one past the last pair marks padding
    block_experts.fill_(-1)
    blocks = 0
    for expert in experts[experts >= 0].unique():
        for pairs in torch.where(experts == expert)[0].split(block_size):
            slots[blocks * block_size :][: len(pairs)] = pairs
            block_experts[blocks] = expert
            blocks += 1
    return blocks * block_size


def moe_align_block_size(chosen, num_experts, block_size, slots, block_experts, used, *unused, **unused_by_name):
    used[0] = _sort_into_blocks(chosen.flatten(), block_size, slots, block_experts)


def moe_lora_align_block_size(
    chosen,
    adapter_of_token,
    num_experts,
    block_size,
    max_loras,
    max_slots,
    max_blocks,
    slots,
    block_experts,
    used,
    enabled,
    adapters,
    expert_map=None,
):
    """The same, with a list for each adapter that holds its own tokens alone."""
    slots, block_experts = slots.view(max_loras, -1), block_experts.view(max_loras, -1)
    used.zero_()
    for adapter in adapters[adapters >= 0]:
        if enabled[adapter]:
            own = chosen.where(adapter_of_token[: len(chosen), None] == adapter, -1)
            used[adapter] = _sort_into_blocks(own.flatten(), block_size, slots[adapter], block_experts[adapter])


def moe_sum(by_choice, out, *unused):
    out.copy_(by_choice.sum(dim=1))


def top_k_by(score):
    """A router that scores its logits with this function. Its bias moves the choice, but not the weights."""

    def route(weights, chosen, _, logits, renormalize=False, bias=None, routed_scaling_factor=1.0, is_padding=None):
        scores = score(logits.float())
        best = torch.topk(scores if bias is None else scores + bias, k=chosen.shape[1]).indices
        shares = scores.gather(1, best)
        if renormalize:
            shares /= shares.sum(dim=1, keepdim=True)
        chosen.copy_(best)
        weights.copy_(shares * routed_scaling_factor)

    return route


def silu_and_mul(out, gate_up):
    gate, up = gate_up.chunk(2, dim=-1)
    out.copy_(functional.silu(gate) * up)


def gelu_tanh_and_mul(out, gate_up):
    gate, up = gate_up.chunk(2, dim=-1)
    out.copy_(functional.gelu(gate, approximate="tanh") * up)


def swigluoai_and_mul(out, gate_up, alpha=1.702, limit=7.0):
    """gpt-oss, whose gate and up alternate."""
    gate, up = gate_up.unflatten(-1, (-1, 2)).unbind(-1)
    gate = gate.clamp(max=limit)
    out.copy_(gate * (alpha * gate).sigmoid() * (1 + up.clamp(-limit, limit)))


def concat_and_cache_mla(latent, rotary, cache, slots, *unused, **unused_by_name):
    for token, slot in enumerate(slots.tolist()):
        if slot >= 0:
            cache[divmod(slot, cache.shape[1])] = torch.cat([latent[token], rotary[token]])


def mamba_scan(out, states, x, step, decay, b, c, skip, gate, starts, *unused):
    """Mamba 2's recurrence, a token at a time. `states` is `[sequence, head, channel, state]`."""
    assert gate is None
    b, c = (own.repeat_interleave(x.shape[1] // own.shape[1], 1)[:, :, None] for own in (b, c))
    for state, start, end in zip(states, starts, starts[1:], strict=False):
        for token in range(start, end):
            state *= (step[token] * decay).exp()[:, None, None]
            state += (step[token, :, None] * x[token])[..., None] * b[token]
            out[token] = (state * c[token]).sum(-1) + skip[:, None] * x[token]
