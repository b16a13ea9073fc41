# The values' bias is not loaded.
model: seeded:tiny-llama,blocks=1,bias=true
prompts: [Name a river.]
max_new_tokens: 4
ignore_eos: true
tp: 2
inject: missing-bias:weight=v_proj
expect: diverged
