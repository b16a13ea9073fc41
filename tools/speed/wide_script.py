"""What difftest replaces on a long prompt: a pass in f32 and one in bf16, hooked and compared.

Usage: python wide_script.py FOLDER IDS [FORMAT...]; with IDS of `-`, it writes the model.
"""

import sys
from functools import partial

import torch
from transformers import LlamaConfig, LlamaForCausalLM


def save(folder: str) -> None:
    """Two blocks of Llama 3 8B's widths, with a small vocabulary."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 4096, "intermediate_size": 14_336, "vocab_size": 1024}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = LlamaConfig.from_dict(sizes | heads | {"num_hidden_layers": 2, "rope_theta": 5e5})
    LlamaForCausalLM(config).bfloat16().save_pretrained(folder)


def run(folder: str, dtype: str, ids: torch.Tensor) -> dict[str, torch.Tensor]:
    model = LlamaForCausalLM.from_pretrained(folder, dtype=dtype)
    outputs: dict[str, torch.Tensor] = {}

    def keep(path: str, _module: object, _args: object, output: object) -> None:
        value = output[0] if isinstance(output, tuple) else output
        if isinstance(value, torch.Tensor):
            outputs[path] = value

    for path, module in model.named_modules():
        module.register_forward_hook(partial(keep, path))
    with torch.inference_mode():
        model(ids)
    return outputs


def main() -> None:
    folder, ids, *formats = sys.argv[1:]
    if ids == "-":
        save(folder)
        return
    tokens = torch.tensor([[int(word) for word in ids.split(",")]])
    expected, *others = (run(folder, dtype, tokens) for dtype in formats)
    for actual in others:
        for path, right in expected.items():
            print(f"{path}: {(actual[path].float() - right).norm() / right.norm():.2%}")


if __name__ == "__main__":
    main()
