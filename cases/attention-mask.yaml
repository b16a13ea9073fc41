# A window of four keys, in a model that has none.
model: seeded:tiny-llama,blocks=1
prompts: [Name a river.]
max_new_tokens: 4
ignore_eos: true
tp: 2
inject: attention-mask:variant=window,size=4
expect: diverged
