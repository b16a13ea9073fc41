# One rank's scores are four times too large.
model: seeded:tiny-llama,blocks=1
prompts: [Name a river.]
max_new_tokens: 4
ignore_eos: true
tp: 2
inject: attention-scale:factor=4,rank=1
expect: diverged
