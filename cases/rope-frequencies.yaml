# Another rope_theta than the config's.
model: seeded:tiny-llama,blocks=1
prompts: [Name a river.]
max_new_tokens: 4
ignore_eos: true
tp: 2
inject: rope-frequencies:variant=theta,theta=500
expect: diverged
