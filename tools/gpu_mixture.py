"""Has a tiny random Mixtral generate on the GPU, for gpu-check: `gpu_mixture.py FOLDER`."""

import sys

import torch
import transformers


def main(folder: str) -> None:
    torch.manual_seed(0)
    config = transformers.MixtralConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.1,
    )
    transformers.MixtralForCausalLM(config).save_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    prompts = torch.randint(3, 256, (2, 12), device=device)
    model.to(device).generate(prompts, max_new_tokens=4, eos_token_id=None)


if __name__ == "__main__":
    main(sys.argv[1])
