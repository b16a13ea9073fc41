"""A user's vLLM script: `vllm_script.py MODEL [ENGINE SETTINGS] [SAMPLING] [BUG...]`, in JSON."""

import json
import sys

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    model, engine, sampling = [*sys.argv[1:4], "{}", "{}"][:3]
    engine, bugs = json.loads(engine), sys.argv[4:]
    if bugs:
        engine["worker_extension_cls"] = "vllm_bugs.Bugs"
    llm = LLM(model, **engine)
    for bug in bugs:
        llm.collective_rpc(bug)

    # Longer than a block of the cache, which on the CPU holds 128 tokens.
    story = [3 + 7 * i % 40 for i in range(135)]
    if not engine.get("skip_tokenizer_init"):
        text = "The river runs past the old mill, under the bridge, and down to the sea. " * 8
        story = llm.get_tokenizer().encode(text)[:135]
    for prompts in [story, story[9:14]], [[*story, *story[:3]]]:
        tokens = [{"prompt_token_ids": prompt} for prompt in prompts]
        for output in llm.generate(tokens, SamplingParams(**json.loads(sampling))):
            print(f"cached {output.num_cached_tokens} chose {output.outputs[0].token_ids}")
