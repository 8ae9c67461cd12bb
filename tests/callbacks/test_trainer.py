"""transformers' real Trainer with the callback, against an imitation of SGLang."""

import copy
import threading

import peft
import pytest
import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import lora_bridge
from lora_bridge import LoraBridgeError
from tests.judges import ranks, tiny_models
from tests.mock_servers import MockSglang

UPLOAD = "/load_lora_adapter_from_tensors"


@pytest.fixture
def server(tmp_path):
    tiny_models.build("qwen3_moe").save_pretrained(tmp_path / "base")
    with MockSglang(tmp_path / "base") as running:
        assert running.model  # building it later would draw from the trainer's random numbers
        yield running


def new_model(server, **lora):
    base = copy.deepcopy(tiny_models.build("qwen3_moe"))
    base.name_or_path = base.config.name_or_path = server.base
    return peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["q_proj", "o_proj"], **lora))


def trainer_with(callback, server, folder, *others, steps=5, **settings):
    settings = {"save_strategy": "no", "learning_rate": 0.05, "use_cpu": True, "disable_tqdm": True} | settings
    arguments = transformers.TrainingArguments(folder / "run", max_steps=steps, report_to=[], **settings)
    data = [{"input_ids": tokens, "labels": tokens} for tokens in tiny_models.TOKENS]
    model = new_model(server, lora_dropout=0.1)
    return transformers.Trainer(model, arguments, train_dataset=data, callbacks=[callback, *others])


def uploaded(server):
    return [
        body["lora_name"] for route, body in server.requests if route == UPLOAD and "bridge" not in body["lora_name"]
    ]


@pytest.mark.stress
@pytest.mark.parametrize(("every", "steps"), [(1, [0, 1, 2, 3, 4, 5]), (2, [0, 2, 4, 5]), ("save", [0, 3, 5])])
def test_the_steps_that_are_pushed(every, steps, server, tmp_path):
    callback = lora_bridge.PushFromTrainer(server.url, name="policy-{step}", every=every)
    trainer = trainer_with(callback, server, tmp_path, save_strategy="steps", save_steps=3)
    trainer.train()
    assert uploaded(server) == [f"policy-{step}" for step in steps]
    assert (callback.latest.step, callback.latest.push.name) == (5, "policy-5")
    assert lora_bridge.verify(trainer.model, server.url, name="policy-5", against="peft")


def test_training_goes_on_during_a_push_which_still_sends_its_own_step(server, tmp_path):
    third_step = threading.Event()

    class Signal(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 3:
                third_step.set()

    def wait(body):
        assert "policy-0" not in server.folders or third_step.wait(60)

    callback = lora_bridge.PushFromTrainer(server.url, name="policy-{step}", every=2)
    trainer = trainer_with(callback, server, tmp_path, Signal(), steps=3, save_strategy="steps", save_steps=2)
    server.before["/server_info"] = wait
    trainer.train()
    assert lora_bridge.verify(tmp_path / "run/checkpoint-2", server.url, name="policy-2", against="peft")


def test_verifying_logs_the_k3_and_changes_nothing_in_training(server, tmp_path):
    trained = []
    for verify in (True, False):
        transformers.set_seed(0)
        trainer = trainer_with(lora_bridge.PushFromTrainer(server.url, verify=verify), server, tmp_path, steps=2)
        trainer.train()
        trained.append(trainer)
    k3s = {entry["step"]: entry["push/k3"] for entry in trained[0].state.log_history if "push/k3" in entry}
    assert list(k3s) == [0, 1, 2] and max(k3s.values()) < 1e-9
    assert lora_bridge.diff(trained[0].model, trained[1].model).error == 0


def test_a_server_that_computes_something_else_stops_training(server, tmp_path):
    server.drops = "layers.1"
    trainer = trainer_with(lora_bridge.PushFromTrainer(server.url, verify=True), server, tmp_path)
    with pytest.raises(LoraBridgeError, match=r"(?s)does not compute.*step 1 failed.*keep_training"):
        trainer.train()
    assert trainer.state.global_step == 2


@pytest.mark.parametrize("keep_training", [False, True])
def test_a_failed_push(keep_training, server, tmp_path, caplog):
    server.before[UPLOAD] = lambda body: (500, {}) if body["lora_name"] == "policy-2" else None
    callback = lora_bridge.PushFromTrainer(server.url, name="policy-{step}", keep_training=keep_training)
    trainer = trainer_with(callback, server, tmp_path)
    if keep_training:
        trainer.train()
        assert "the push of step 2 failed" in caplog.text and "policy-5" in server.folders
    else:
        with pytest.raises(LoraBridgeError, match="the push of step 2 failed"):
            trainer.train()
        assert trainer.state.global_step == 3


def test_a_server_that_is_down_costs_no_step(server, tmp_path):
    server.before["/v1/models"] = lambda body: (503, {})
    trainer = trainer_with(lora_bridge.PushFromTrainer(server.url), server, tmp_path)
    with pytest.raises(LoraBridgeError, match="503"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_every_rank_of_fsdp2_calls_it_and_all_stop_together(server, tmp_path):
    """The loop is the test's, since accelerate shards nothing on a CPU."""
    server.before[UPLOAD] = lambda body: (500, {}) if body["lora_name"] == "policy-3" else None
    model, ids = new_model(server), torch.tensor(tiny_models.TOKENS)

    def run():
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        optimizer, state = torch.optim.SGD(model.parameters(), lr=1), transformers.TrainerState()
        callback, verdicts = lora_bridge.PushFromTrainer(server.url, name="policy-{step}", verify=True), []
        callback.on_train_begin(None, state, None, model=model)
        with pytest.raises(LoraBridgeError, match="the push of step 3 failed"):
            for state.global_step in range(1, 9):
                model(input_ids=ids, labels=ids).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                callback.on_step_end(None, state, None, model=model)
                verdicts.append(callback.latest.verifications[0].verdict)
        return verdicts

    assert ranks.launch(run, 2) == [["cannot tell", "applied", "applied"]] * 2


@pytest.mark.parametrize("arguments", [{"every": 0}, {"every": "epoch"}, {"name": ""}, {"rank": -1}])
def test_a_bad_argument_is_refused_at_once(arguments):
    with pytest.raises(LoraBridgeError, match=next(iter(arguments))):
        lora_bridge.PushFromTrainer("http://localhost:8000", **arguments)
