#!/usr/bin/env bash
# From a trainer's shards to a `vllm serve` line. Usage: examples/shards_to_vllm.sh OUT
set -eu
out=$1
adapter=$(dirname "$0")/../tests/fixtures/peft/qwen3_5_moe_vl-all-peft0.18.1-tf5.6.2

# A real adapter from PEFT 0.18, cut as a trainer at TP2 and EP2 would save it.
lora-bridge inspect "$adapter" --model "$adapter/base"
lora-bridge convert "$adapter" "$out/shards" --to megatron --tp 2 --ep 2 --model "$adapter/base"

lora-bridge convert "$out/shards" "$out/vllm" --to vllm
lora-bridge check "$out/vllm" --for vllm
lora-bridge diff "$adapter" "$out/vllm" --model "$adapter/base"
