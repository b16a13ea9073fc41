"""For each report, the causes that are right for it. They are model-labelled, before scoring."""

ROPE = ("rope-frequencies", "config-setting")

CAUSES: dict[str, tuple[str, ...]] = {
    "meta-pytorch/gpt-fast#179": ROPE,
    "huggingface/transformers#30652": ("attention-mask",),
    "ml-explore/mlx-examples#1057": ("config-setting",),
    "meta-pytorch/gpt-fast#233": ("attention-mask",),
    "NVIDIA/TensorRT-LLM#4815": ROPE,
    "tanishqkumar/ssd#22": ("kv-cache",),
    "kvcache-ai/Mooncake#4153": ("kv-cache",),
    "m0at/rvllm#32": ("kv-cache",),
    "sgl-project/sglang#4823": ("attention-mask", "config-setting"),
    "vllm-project/vllm#54962": ("stale-buffer",),
    "kekzl/imp#81": ("norm-offset",),
    "huggingface/transformers#33317": ("overflow",),
    "tenstorrent/tt-metal#15737": ROPE,
    "lightseekorg/tokenspeed#80": ("double-all-reduce",),
    "vllm-project/vllm#58061": (),
    "flashinfer-ai/flashinfer#4312": (),
    "huggingface/transformers#8518": (),
    "huggingface/transformers#25284": ("attention-mask",),
    "microsoft/onnxruntime#32600": ("overflow",),
    "NVIDIA/TensorRT-Model-Connect#1304": ("rope-frequencies",),
}
