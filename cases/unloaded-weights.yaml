# Some rows of a weight stay zero.
model: seeded:tiny-llama,blocks=1
prompts: [Name a river.]
max_new_tokens: 4
ignore_eos: true
tp: 2
inject: unloaded-weights:weight=up_proj,axis=rows,start=5,count=9
expect: diverged
