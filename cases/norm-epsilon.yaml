# The norms have another epsilon than the config's.
model: seeded:tiny-llama,blocks=1
prompts: [Name a river.]
max_new_tokens: 4
ignore_eos: true
tp: 2
inject: norm-epsilon:value=0.5
expect: diverged
