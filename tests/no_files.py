"""Run as a module, it pushes an adapter from a process that cannot write: python -m tests.no_files RUN BASE URL NAME"""

import os
import sys

import lora_bridge

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT


def forbid(event, arguments):
    if event in ("os.mkdir", "os.rename") or (event == "open" and arguments[2] & _WRITING):
        os._exit(3)  # an exception could be caught


if __name__ == "__main__":
    run, base, url, name = sys.argv[1:]
    in_memory = lora_bridge.convert(run, to="peft", model=base)
    sys.dont_write_bytecode = True
    sys.addaudithook(forbid)
    adapter = lora_bridge.open_adapter(in_memory.tensors, in_memory.config, model=base)
    print(lora_bridge.push(adapter, url, name=name).version)
