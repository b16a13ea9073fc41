# The norms add 1 to their weights, as only Gemma's should.
model: seeded:tiny-llama,blocks=1
prompts: [Name a river.]
max_new_tokens: 4
ignore_eos: true
tp: 2
inject: norm-offset
expect: diverged
