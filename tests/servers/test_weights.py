"""What `send_to_sglang` refuses, against imitations. The real updates are in tests/tools/sglang and vllm."""

import sys

import pytest

from lora_bridge import LoraBridgeError, refit


@pytest.mark.parametrize(
    ("kind", "options", "said"),
    [
        ("sglang", {}, "without --enable-lora"),
        ("sglang", {"lora_enabled": True}, "only vLLM takes"),
        ("sglang", {"keep_stacked": True}, "only vLLM takes"),
        ("vllm", {}, "is not SGLang"),
    ],
)
def test_a_stream_that_would_not_arrive_whole_is_not_begun(kind, options, said, base, save, request):
    server = request.getfixturevalue(kind)
    with pytest.raises(refit.RefitError, match=said) as raised:
        refit.send_to_sglang(refit.WeightStream(base, save(), **options), server.url, group=None)
    assert raised.value.state == "stale" and not any("weight" in route for route, _ in server.requests)


def test_a_server_that_lacks_the_adapters_chat_template(sglang, base, save):
    sglang.flags, source = {"enable_lora": False}, save()
    (source / "chat_template.jinja").write_text("{{ own }}")
    with pytest.raises(refit.RefitError, match=r"--chat-template .*open_adapter"):
        refit.send_to_sglang(refit.WeightStream(base, source), sglang.url, group=None)
    assert not any("weight" in route for route, _ in sglang.requests)


def test_a_source_for_vllm_needs_vllm(base, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(LoraBridgeError, match="Install vLLM"):
        refit.vllm_source(refit.WeightStream(base))
