# Cached steps read zeros in place of some keys and values.
model: seeded:tiny-llama,blocks=1
prompts: [Name a river.]
max_new_tokens: 4
ignore_eos: true
tp: 2
inject: kv-cache:variant=zeros,start=4,count=4
expect: diverged
