import multiprocessing
import os
import time

import pytest
import torch
import torch.distributed as dist

import lora_bridge
from lora_bridge import LoraBridgeError, refit
from tests.checkpoints import load_checkpoint, published_tensors, save_checkpoint
from tests.judges import ranks, tiny_models
from tests.support import DEVICES, assert_identical, case, read_json

QWEN = case("qwen3_moe-all")
WEIGHTS = published_tensors(QWEN, torch.bfloat16)


def stream_of(**options):
    return refit.WeightStream(WEIGHTS, QWEN, model=QWEN.base, **options)


def sampler(weights=WEIGHTS, device="cpu"):
    """Parameters with their experts packed, and those packings."""
    packings = {
        name: refit.BlockMajorK(value.shape, torch.arange(value.shape[1]).roll(3), block_bytes=4)
        for name, value in weights.items()
        if ".experts." in name
    }
    parameters = {
        name: (packings[name].pack(v) if name in packings else v.clone()).to(device) for name, v in weights.items()
    }
    return parameters, packings


@pytest.fixture(scope="module")
def merged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("merged")
    base = save_checkpoint(folder / "base", WEIGHTS, QWEN.base)
    return load_checkpoint(lora_bridge.merge(QWEN, folder / "out", model=base).path)


@pytest.mark.parametrize("device", DEVICES)
def test_experts_leave_as_matrices_with_the_bytes_of_a_merge(merged, device):
    streamed = dict(refit.WeightStream({k: v.to(device) for k, v in WEIGHTS.items()}, QWEN, model=QWEN.base))
    stacked, parent = merged["model.layers.1.mlp.experts.gate_up_proj"], "model.layers.1.mlp.experts.3"
    assert torch.equal(streamed[f"{parent}.gate_proj.weight"].cpu(), stacked[3, :10])
    assert torch.equal(streamed[f"{parent}.up_proj.weight"].cpu(), stacked[3, 10:])
    assert {value.ndim for value in streamed.values()} == {1, 2}
    assert_identical(dict(stream_of(keep_stacked=True)), merged)


def test_a_dense_model_with_no_adapter_passes_through():
    found = case("llama-all")
    weights = published_tensors(found)
    assert_identical(dict(refit.WeightStream(weights, model=found.base)), weights)


def test_metadata_describes_the_payload_and_reads_no_weight(tmp_path):
    base = save_checkpoint(tmp_path / "base", WEIGHTS, QWEN.base)
    stream = refit.WeightStream(base, QWEN, bucket_bytes=2000)
    buckets = list(stream.buckets())
    assert stream.metadata == [(name, value.shape, value.dtype) for bucket in buckets for name, value in bucket]
    assert all(len(bucket) == 1 or sum(value.nbytes for _, value in bucket) <= 2000 for bucket in buckets)
    assert max(map(len, buckets)) > 1
    poisoned = save_checkpoint(tmp_path / "nan", {key: value * torch.nan for key, value in WEIGHTS.items()}, QWEN.base)
    assert refit.WeightStream(poisoned, QWEN).metadata == stream.metadata
    with pytest.raises(LoraBridgeError, match="not finite"):
        list(refit.WeightStream(poisoned, QWEN))


def test_only_changed_sends_whole_modules_and_no_others(tmp_path):
    def names(found, adapter):
        stream = refit.WeightStream(published_tensors(found), adapter, model=found.base, only_changed=True)
        return {name.removeprefix("model.layers.") for name, _ in stream}

    parts = ("gate", "up", "down")
    experts = {f"{n}.mlp.experts.{e}.{part}_proj.weight" for n in range(2) for e in range(4) for part in parts}
    assert names(QWEN, case("qwen3_moe-down")) == experts
    for family, module, expected in [
        ("qwen2", "self_attn.k_proj", [f"self_attn.{p}_proj.{kind}" for p in "qkv" for kind in ("weight", "bias")]),
        ("llama", "mlp.up_proj", ["mlp.gate_proj.weight", "mlp.up_proj.weight"]),
        ("qwen3_5", "linear_attn.in_proj_z", ["linear_attn.in_proj_qkv.weight", "linear_attn.in_proj_z.weight"]),
        ("deepseek_v3", "self_attn.q_a_proj", ["self_attn.q_a_proj.weight", "self_attn.kv_a_proj_with_mqa.weight"]),
    ]:
        found = case(f"{family}-all")
        tensors = {key: value for key, value in found.tensors.items() if f"layers.0.{module}." in key}
        assert names(found, found.copy(tmp_path / family, tensors, target_modules=[])) == {
            f"0.{name}" for name in expected
        }


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("first_pass", [list, lambda stream: next(stream.buckets())], ids=["whole", "aborted"])
def test_each_pass_sends_the_adapter_as_it_is_now(first_pass, device):
    found = case("qwen3_moe-per_expert-peft0.18.1-tf4.57.6")  # loading copies these, so they could go stale
    tensors = {key: value.to(device) for key, value in found.tensors.items() if "layers.0.mlp" in key}
    adapter = lora_bridge.open_adapter(tensors, found.config, model=QWEN.base, allow=["missing-layers"])
    weights = {key: value.to(device) for key, value in WEIGHTS.items()}
    stream = refit.WeightStream(weights, adapter, only_changed=True, bucket_bytes=1000)
    first_pass(stream)
    for value in tensors.values():
        value.add_(0.5)
    assert_identical(dict(stream), dict(refit.WeightStream(weights, adapter, only_changed=True)))


def test_a_stream_reports_noise_that_a_merge_refuses(tmp_path, caplog):
    faint, base = QWEN.copy(tmp_path / "faint", lora_alpha=5e-5), save_checkpoint(tmp_path / "base", WEIGHTS, QWEN.base)
    stream = refit.WeightStream(base, faint)
    assert stream.lost is None
    list(stream.buckets())
    assert "drowns the update" in caplog.text
    merged = lora_bridge.merge(faint, tmp_path / "out", model=base, lossy=True)
    assert (stream.lost, stream.share_kept, stream.notes) == (merged.lost, merged.share_kept, merged.notes)
    assert stream.shares_kept == merged.shares_kept


@pytest.mark.parametrize("width", [12, 24, 10], ids=["square gate_up", "square down", "neither"])
@pytest.mark.parametrize("held_transposed", [False, True])
def test_stacked_experts_arrive_the_right_way_round(width, held_transposed):
    config = read_json(case("qwen3_vl_moe-all").base / "config.json")
    config["text_config"]["moe_intermediate_size"] = width
    sent = {key: value for key, value in tiny_models.build(config).state_dict().items() if ".experts." in key}
    expected = {key: value.mT.contiguous() if held_transposed else value for key, value in sent.items()}
    parameters = {key: torch.zeros_like(value) for key, value in expected.items()}
    for bucket in refit.WeightStream(sent, model=config, keep_stacked=True, bucket_bytes=1).buckets():
        refit.LiveWeights(parameters, model=config).load(bucket)
    assert_identical(parameters, expected)
    parameters = {key: torch.zeros_like(value) for key, value in expected.items()}
    refit.LiveWeights(parameters, model=config).load(sent.items())  # as transformers holds them
    assert_identical(parameters, expected)


def test_stacked_experts_are_not_sent_to_a_server_that_would_ignore_them():
    found = case("mixtral-all")
    with pytest.raises(LoraBridgeError, match="keep_stacked"):
        refit.WeightStream(published_tensors(found), model=found.base, keep_stacked=True)


def test_block_major_k():
    plain = tiny_models.seeded("weight", (4, 768, 2048)).bfloat16()
    rows = torch.randperm(768, generator=torch.Generator().manual_seed(0))
    packing = refit.BlockMajorK(plain.shape, rows)
    packed = packing.pack(plain)
    assert packed.shape == (4, 32, 768, 64)
    assert torch.equal(packed[2, 5, 100], plain[2, rows[100], 5 * 64 : 6 * 64])
    assert torch.equal(packing.unpack(packed), plain)
    assert not torch.equal(packed.view(plain.shape), plain)
    for bad in ([0] * 768, range(767), range(1, 769), rows.float()):
        with pytest.raises(LoraBridgeError, match="bijection"):
            refit.BlockMajorK(plain.shape, bad)
    with pytest.raises(LoraBridgeError, match="elements"):
        packing.unpack(packed[:3])
    with pytest.raises(LoraBridgeError, match="packed shape"):
        packing.unpack(plain)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("keep_stacked", [False, True])
@pytest.mark.parametrize("bucket_bytes", [1, 1000, 7000, 10**9])
def test_any_bucketing_gives_the_bytes_of_a_cold_load(merged, bucket_bytes, keep_stacked, device):
    parameters, packings = sampler(device=device)
    addresses = [value.data_ptr() for value in parameters.values()]
    live = refit.LiveWeights(parameters, packings, model=QWEN.base)
    for bucket in stream_of(bucket_bytes=bucket_bytes, keep_stacked=keep_stacked).buckets():
        live.load(bucket)
    assert_identical(parameters, sampler(merged, device)[0])
    assert addresses == [value.data_ptr() for value in parameters.values()]


def test_an_exception_in_mid_update_leaves_every_parameter_packed(merged):
    parameters, packings = sampler()
    name, last = "model.layers.0.mlp.experts.gate_up_proj", "model.layers.0.mlp.experts.2.gate_proj.weight"
    bucket = [(key, value.to("meta") if key == last else value) for key, value in stream_of(only_changed=True)]
    with pytest.raises(NotImplementedError, match="meta"):
        refit.LiveWeights(parameters, packings, model=QWEN.base).load(bucket)
    expected = {key: WEIGHTS[key] for key in packings} | {name: torch.cat([merged[name][:2], WEIGHTS[name][2:]])}
    assert_identical({key: packing.unpack(parameters[key]) for key, packing in packings.items()}, expected)


def test_three_ranks_end_with_the_merged_weights(merged):
    def run():
        parameters, packings = sampler()
        if dist.get_rank() == 1:
            return refit.send(stream_of(bucket_bytes=3000))
        refit.receive(refit.LiveWeights(parameters, packings, model=QWEN.base), src=1)
        return parameters

    for parameters in ranks.launch(run, 3)[::2]:
        assert_identical(parameters, sampler(merged)[0])


class Faulty(refit.LiveWeights):
    def __init__(self, fault):
        super().__init__(*sampler(), model=None if fault == "rejects" else QWEN.base)
        self.fault, self.buckets = fault, 0

    def load(self, bucket):
        self.buckets += 1
        if self.buckets < 3 or self.fault is None:
            return super().load(bucket)
        return {"raises": lambda: 1 / 0, "dies": lambda: os._exit(0), "hangs": lambda: time.sleep(60)}.get(
            self.fault, bool
        )()


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("fault", "state", "message"),
    [
        ("rejects", "stale", "rank 2 failed: model.layers.0.mlp.experts.0.gate_proj.weight is no parameter"),
        ("no plan", "stale", "rank 0 failed"),
        ("raises", "partly updated", "rank 2 failed: ZeroDivisionError"),
        ("returns False", "partly updated", "returned False"),
        ("dies", "partly updated", "a rank died or did not answer"),
        ("hangs", "partly updated", "a rank died or did not answer"),
    ],
)
def test_a_failure_anywhere_raises_everywhere(fault, state, message, tmp_path):
    context = multiprocessing.get_context("fork")
    results = context.Queue()

    def run(rank):
        torch.set_num_threads(1)
        os.environ["GLOO_SOCKET_IFNAME"] = ranks.LOOPBACK
        dist.init_process_group("gloo", f"file://{tmp_path}/meet", world_size=3, rank=rank)
        try:
            if rank == 0:
                refit.send(lambda: stream_of(bucket_bytes=0 if fault == "no plan" else 3000), timeout=5)
            else:
                refit.receive(Faulty(fault if rank == 2 else None), timeout=5)
            results.put((rank, "no error", ""))
        except refit.RefitError as error:
            results.put((rank, error.state, str(error)))
        time.sleep(60)  # a survivor's exit must not be what frees the others

    processes = [context.Process(target=run, args=(rank,)) for rank in range(3)]
    try:
        for process in processes:
            process.start()
        outcomes = sorted(results.get(timeout=40) for _ in range(2 if fault in ("dies", "hangs") else 3))
    finally:
        for process in processes:
            process.kill()
    assert [outcome[:2] for outcome in outcomes] == [(rank, state) for rank in range(len(outcomes))]
    assert all(message in text and f"weights are {state}" in text for _, _, text in outcomes), outcomes


class Slow:
    def check(self, metadata):
        pass

    def load(self, bucket):
        time.sleep(2.5)


@pytest.mark.stress
@pytest.mark.parametrize("laggard", ["sender never comes", "receiver is late with the last bucket"])
def test_after_a_timeout_all_ranks_fail_and_can_destroy_the_group(laggard, tmp_path):
    context = multiprocessing.get_context("fork")
    results = context.Queue()

    def run(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = ranks.LOOPBACK
        dist.init_process_group("gloo", f"file://{tmp_path}/meet", world_size=2, rank=rank)
        stream = refit.WeightStream({"model.norm.weight": torch.ones(24)}, model=QWEN.base)
        dist.barrier()
        time.sleep(600 if rank == 0 and "never" in laggard else 0)
        try:
            refit.receive(Slow(), timeout=1) if rank else refit.send(stream, timeout=1)
            results.put("no error")
        except refit.RefitError as error:
            time.sleep(3 if rank == 0 else 0)  # a trainer lives on
            dist.destroy_process_group()
            results.put(error.state)
        time.sleep(600)

    processes = [context.Process(target=run, args=(rank,)) for rank in range(2)]
    expected = ["stale"] if "never" in laggard else ["partly updated"] * 2
    try:
        for process in processes:
            process.start()
        assert [results.get(timeout=30) for _ in expected] == expected
    finally:
        for process in processes:
            process.kill()
