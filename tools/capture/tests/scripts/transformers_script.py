"""A user's transformers script: `transformers_script.py MODEL WAY OUT`. OUT gets its tokens."""

import os
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

name, way, out = sys.argv[1:]
rank = int(os.environ.get("RANK", 0))
options = {}
if way == "sharded":
    options["distributed_config"] = transformers.distributed.DistributedConfig(tp_size=2)
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, **options)
prompts = torch.tensor([[5, 9, 13, 7, 22, 41, 3, 19, 28], [0, 0, 0, 0, 8, 30, 17, 44, 6]])
if way == "copies":
    prompts[:, -1] += rank
inputs = {"input_ids": prompts, "attention_mask": (prompts != 0).long()}
decoding = {"max_new_tokens": 6, "eos_token_id": None}

if way == "forward":
    result = model(**inputs).logits.argmax(-1)
elif way == "own trace":
    result = model(**inputs).logits
    path = Path(os.environ["DIFFTEST_TRACE_DIR"], "rank0.safetensors")
    save_file(inputs | {"lm_head": result}, path, {"model": name})
elif way == "captured":
    model.generate(prompts[:1, :3], **decoding)
    from difftest_capture import capture

    with capture(model, engine="the script's own"):
        result = model.generate(**inputs, **decoding)
elif way == "warmed up":
    model(prompts[:1, :1])
    result = model.generate(**inputs, **decoding)
else:
    result = model.generate(**inputs, **decoding)
    model.generate(prompts[:1, :3], **decoding)
if rank == 0:
    Path(out).write_text(str(result.tolist()))
if torch.distributed.is_initialized():
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
