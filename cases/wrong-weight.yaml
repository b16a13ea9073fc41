# The first block has a weight of the second.
model: seeded:tiny-llama
prompts: [Name a river.]
max_new_tokens: 4
ignore_eos: true
tp: 2
inject: wrong-weight:weight=up_proj,from=1@model.layers.0
expect: diverged
