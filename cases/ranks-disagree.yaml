# One rank goes on with a token of its own.
model: seeded:tiny-llama,blocks=1
prompts: [Name a river.]
max_new_tokens: 4
ignore_eos: true
tp: 2
inject: ranks-disagree
expect: diverged
