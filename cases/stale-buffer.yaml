# One rank brings its term of the last sum to this one.
model: seeded:tiny-llama,blocks=1
prompts: [Name a river.]
max_new_tokens: 4
ignore_eos: true
tp: 2
inject: stale-buffer:variant=term,rank=1@model.layers.0.mlp
expect: diverged
