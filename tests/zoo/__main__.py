"""Judge every causal and multimodal model type of transformers, or those named, and write PEFT's record."""

import json
import logging
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import msgspec
import transformers

from lora_bridge.pairs.model_types import RECORD, PeftFacts
from tests.zoo.judging import CannotRun, judge
from tests.zoo.shrinking import CLASSES


def main(model_types):
    logging.disable()
    transformers.logging.disable_progress_bar()
    record, counts = json.loads(RECORD.read_text()), Counter()
    for model_type in model_types:
        record.pop(model_type, None)
        try:
            with tempfile.TemporaryDirectory() as folder:
                result = judge(model_type, Path(folder))
        except CannotRun as error:
            outcome, reason = "not run", str(error)
        except Exception:
            outcome, reason = "WRONG", traceback.format_exc(-2)
        else:
            record[model_type] = msgspec.to_builtins(msgspec.convert(result.facts, PeftFacts))
            outcome = f"{'MoE' if result.facts['experts'] else 'dense'}, {'refused' if result.refusals else 'passed'}"
            reason = "; ".join(dict.fromkeys(result.refusals.values()))
        counts[outcome] += 1
        print(f"{model_type}: {outcome}", " ".join(reason.split())[-400:], flush=True)
    rows = (f"  {json.dumps(name)}: {json.dumps(facts)}" for name, facts in sorted(record.items()))
    RECORD.write_text("{\n" + ",\n".join(rows) + "\n}\n")
    print(*(f"{count:4} {outcome}" for outcome, count in sorted(counts.items())), sep="\n")
    return 1 if counts["WRONG"] else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or sorted(CLASSES)))
