"""An imitation of vLLM with our plug-in, which reads each upload and drops it: python -m benchmarks.sink BASE"""

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

from lora_bridge.tools.vllm import uploads

BASE, adapters, scratch = sys.argv[1], {}, memoryview(bytearray(2**20))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        listed = [{"id": name, "root": root, "parent": BASE} for name, (root, _) in adapters.items()]
        models = [{"owned_by": "vllm", **model} for model in ({"id": BASE, "root": BASE}, *listed)]
        about = {"protocol": uploads.PROTOCOL, "max_lora_rank": 512, "most_bytes": 2**40}
        self.answer(
            {"/v1/models": {"data": models}, "/version": {"version": "0.36.0"}, uploads.ABOUT: about}.get(self.path)
        )

    def do_POST(self):
        url, size = urlsplit(self.path), int(self.headers["Content-Length"])
        if url.path in (uploads.LOAD, "/raw"):
            if url.path == uploads.LOAD:
                header = self.rfile.read(int.from_bytes(self.rfile.read(8), "little"))
                manifest = json.loads(json.loads(header)["__metadata__"]["lora_bridge_upload"])
                root = f"lora-bridge:{manifest['source']}/{manifest['version']}/0"
                adapters[parse_qs(url.query)["name"][0]] = root, manifest["alpha"]
                size -= 8 + len(header)
            left = size
            while left:
                left -= self.rfile.readinto1(scratch[: min(left, len(scratch))])
            return self.answer(size)
        request = json.loads(self.rfile.read(size))
        if "lora_name" in request:
            return self.answer(adapters.pop(request["lora_name"]))
        has_effect = adapters.get(request["model"], (None, 0))[1] > 0
        chosen = {"tokens": ["token_id:0"], "token_logprobs": [-1.0 - has_effect]}
        return self.answer(
            {"choices": [{"index": index, "logprobs": chosen} for index in range(len(request["prompt"]))]}
        )

    def answer(self, content):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *arguments):
        pass


server = HTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
