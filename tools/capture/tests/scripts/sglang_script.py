"""A user's SGLang script: `sglang_script.py MODEL [ENGINE ARGUMENTS AS JSON]`."""

import json
import os
import sys

import sglang

# Each rank imports this file too.
if os.environ.get("PLANT_BUGS"):
    import sglang_bugs  # noqa: F401

if __name__ == "__main__":
    model, arguments = [*sys.argv[1:], "{}"][:2]
    engine = sglang.Engine(model_path=model, **json.loads(arguments))
    # The first two share a beginning, and the last finds the first in the cache.
    story = [3 + (7 * i) % 40 for i in range(12)]
    for prompts in [story, [*story[:2], 5, 6]], [[*story, 9, 8]]:
        sampling = {"temperature": 0, "max_new_tokens": 3}
        for output in engine.generate(input_ids=prompts, sampling_params=sampling):
            print("cached", output["meta_info"]["cached_tokens"], "chose", output["output_ids"])
    engine.shutdown()
