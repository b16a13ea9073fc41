from llama_runs import environment, folder, smollm2, tiny  # noqa: F401
