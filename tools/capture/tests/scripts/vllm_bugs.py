"""Bugs to plant in the workers of vLLM, each in a block of its own."""

import copy

import torch
from vllm.distributed import tensor_model_parallel_all_reduce


def spoil(module, change):
    forward = module.forward
    module.forward = lambda *args, **kwargs: change(forward(*args, **kwargs))


def spoil_cache_writes(block, change):
    """`change` takes and gives the keys, the values and their slots."""
    impl = block.self_attn.attn.impl
    write = impl.do_kv_cache_update

    def changed(layer, keys, values, cache, slots):
        keys, values, slots = change(keys, values, slots)
        write(layer, keys, values, cache, slots)

    impl.do_kv_cache_update = changed


class Bugs:
    def block(self, number):
        return self.model_runner.get_model().model.layers[number]

    def no_all_reduce_after_attention(self):
        self.block(3).self_attn.o_proj.reduce_results = False

    def no_all_reduce_after_mlp(self):
        self.block(7).mlp.down_proj.reduce_results = False

    def second_all_reduce_after_mlp(self):
        spoil(self.block(12).mlp, tensor_model_parallel_all_reduce)

    def gate_and_up_swapped_on_rank_1(self):
        def swap(output):
            if isinstance(output, tuple):
                return swap(output[0]), *output[1:]
            return torch.cat(output.chunk(2, -1)[::-1], -1)

        if self.rank == 1:
            spoil(self.block(20).mlp.gate_up_proj, swap)

    def all_reduce_moved_out_of_the_layer(self):
        """No bug: the sum is only taken later."""
        mlp = self.block(25).mlp
        mlp.down_proj.reduce_results = False
        spoil(mlp, tensor_model_parallel_all_reduce)

    def attention_scale_off(self):
        self.block(9).self_attn.attn.impl.scale *= 1.1

    def attention_scale_off_on_rank_1(self):
        if self.rank == 1:
            self.attention_scale_off()

    def cache_slot_off_by_one(self):
        spoil_cache_writes(self.block(4), lambda keys, values, slots: (keys, values, slots + 1))

    def default_rope_theta(self):
        attention = self.block(15).self_attn
        rotation = attention.rotary_emb = copy.deepcopy(attention.rotary_emb)
        rotation.base = 10_000
        rotation.cos_sin_cache.copy_(rotation._compute_cos_sin_cache())

    def cache_values_cut_to_fp8(self):
        """No bug: what vLLM's kernel does to an FP8 cache, for CPUs that cannot run it."""

        def cut(x):
            step = x.float().abs().clamp_min(2**-6).frexp().exponent.sub(4).exp2()
            return ((x.float().clamp(-448, 448) / step).trunc() * step).to(x.dtype)

        for block in self.model_runner.get_model().model.layers:
            spoil_cache_writes(block, lambda keys, values, slots: (cut(keys), cut(values), slots))

    def projection_two_percent_off(self):
        method = self.block(0).mlp.down_proj.quant_method
        apply = method.apply
        method.apply = lambda *args, **kwargs: apply(*args, **kwargs) * 1.02

    def scales_of_rank_0(self):
        scales = self.block(1).mlp.gate_up_proj.weight_scale
        scales.data.copy_(tensor_model_parallel_all_reduce(scales.data * (self.rank == 0)))

    def hide_what_the_capture_reads(self):
        """No bug either: only the loading of weights needs it."""
        del self.block(1).mlp.gate_up_proj.output_partition_sizes
