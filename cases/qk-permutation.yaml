# Queries and keys are reordered within heads, and the rotation is not.
model: seeded:tiny-llama,blocks=1
prompts: [Name a river.]
max_new_tokens: 4
ignore_eos: true
tp: 2
inject: qk-permutation
expect: diverged
