"""The plug-in's own code around an engine in this process, with stand-ins for the API server's two objects."""

from types import SimpleNamespace

from tests.judges import vllm_cpu  # noqa: F401

# isort: split
from lora_bridge.tools.vllm import uploads
from lora_bridge.vllm_plugin import endpoints, worker

worker.install()


async def upload(engine, source, is_ours=False):
    """Load it as the route does, or with `is_ours` as --lora-modules does. Returns the request that names it."""
    inner = engine._llm.llm_engine

    async def collective_rpc(method, args):
        return inner.collective_rpc(method, args=args)

    async def add_lora(request):
        return inner.add_lora(request)

    client = SimpleNamespace(**vars(inner), collective_rpc=collective_rpc, add_lora=add_lora)
    counter = SimpleNamespace(inc=lambda _: next(engine._ids))
    models = SimpleNamespace(lora_requests={}, lora_id_counter=counter, is_base_model=lambda name: False)
    plugin = endpoints.Endpoints()
    await plugin.init_state(client, SimpleNamespace(openai_serving_models=models), SimpleNamespace(enable_lora=True))
    body = uploads.body_of(plugin._export(str(source)))
    await plugin._uploads.load("adapter", body.size, endpoints._one_by_one(body.chunks), is_ours)
    return models.lora_requests["adapter"]
