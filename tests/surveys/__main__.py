"""Write a server's table again, or only the named rows: python -m tests.surveys vllm|sglang [NAME...]"""

import gc
import importlib
import logging
import sys


def main(server, *names):
    survey = importlib.import_module(f"tests.surveys.{server}_survey")  # first, since it prepares the process
    known = importlib.import_module(f"lora_bridge.tools.{server}.model_types")
    import torch
    import transformers

    from tests.surveys import bases, tables

    torch.set_num_threads(1)  # OpenMP's threads hang a child that was forked after they ran
    logging.disable()
    transformers.logging.disable_progress_bar()
    gc.freeze()
    rows = dict(known.table()) if names else {}
    others = sorted(set(survey.architectures()) - set(map(bases.architecture_of, bases.MODEL_TYPES)))
    for name in names or (*bases.MODEL_TYPES, *others):
        rows[name], reason = tables.row(survey, name)
        if reason:
            print(f"{name} was not built: {reason}", flush=True)
    tables.write(known.RECORD, {name: own for name, own in rows.items() if own})


if __name__ == "__main__":
    main(*sys.argv[1:])
