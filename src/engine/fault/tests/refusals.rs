//! Faults that are misspelt, or could change nothing.

use super::{record, rows};
use crate::engine::tests::{Recorded, prompts, settings, tiny};
use crate::engine::{Fault, Settings, check};

#[test]
fn bad_spellings_get_their_remedy() {
    let table = "
        missing-allreduce | did you mean missing-all-reduce?
        head-order:varient=rotated | did you mean variant?
        head-order:variant=rotate | did you mean rotated?
        head-order:rank=-1 | whole number
        head-order:rank=0,rank=1 | twice
        head-order:rotated | not KEY=VALUE
        head-order@ | dotted segments
        head-order@a\u{1b}[2J | \\u{1b}
        fused-split:rank=0 | takes no keys
        partial-norm:size=8 | needs variant=last
        incomplete-all-reduce:count=0 | 1 or more
        rope-position:by=0 | other than 0
        rope-position:variant=bf16,by=2 | needs variant=offset
        attention-scale:factor=1 | other than 1
        attention-scale:factor=nan | finite number
        attention-scale:factor=1e39 | finite number
        attention-mask:size=0 | 1 or more
        attention-mask:start=1 | needs variant=missing
        attention-mask:variant=acausal,steps=cached | leave out steps
        kv-cache:steps=prefill | leave out steps
        kv-cache:variant=shifted,count=2 | needs variant=zeros or nan or row
        rope-frequencies:theta=1 | above 1
        rope-frequencies:variant=share,share=1.5 | at most 1
        qk-permutation:weight=v | use qk, q, k
        norm-epsilon:value=-1 | 0 or more
        stale-buffer:rank=0 | needs variant=term
        head-order:variant=swapped,first=1,second=1 | name two heads
        head-order:steps=decode | use all, prefill, cached
        partial-norm:variant=shards,over=all | needs variant=rank or last
        wrong-weight:steps=cached | unknown key
        double-all-reduce:rank=0 | unknown key
        overflow | --dtype f16";
    for [text, expected] in rows(table) {
        let error = text.parse::<Fault>().unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn faults_that_cannot_take_effect_are_refused() {
    // The faults, the model, ranks, prompts, new tokens, and part of the message.
    let table = "
        missing-all-reduce | | 1 | 2 | 4 | --tp 2 or more
        dropped-rank:rank=2 | | 2 | 2 | 4 | no rank 2
        mask-ignored | | 2 | 1 | 4 | no padding
        position-bias-offset:variant=batch-rank0 | | 2 | 1 | 4 | two or more prompts
        head-order | | 6 | 2 | 4 | one head
        head-order:rank=3 | | 4 | 2 | 4 | one head
        head-order@encoder.block.2 | | 2 | 2 | 4 | matches no checkpoint
        cache-position@encoder | | 2 | 2 | 4 | such as decoder.block.0
        cache-position | | 2 | 2 | 1 | --max-new-tokens 2 or more
        bucket-direction | | 2 | 2 | 9 | --max-new-tokens 10 or more
        uneven-split | | 2 | 2 | 4 | evenly
        wrong-split-axis:weight=q | | 4 | 2 | 4 | do not divide the 6 heads
        wrong-split-axis:variant=head-dim | | 3 | 2 | 4 | channels of a head
        wrong-split-axis:weight=wi | | 2 | 2 | 4 | gated ones have wi_0
        wrong-split-axis:variant=round-robin,weight=all@encoder.block.0.layer.1 | | 2 | 2 | 4 | is correct
        wrong-shard:from=1 | | 2 | 2 | 4 | its own slice
        wrong-shard:rank=0,from=3,weight=q | | 4 | 2 | 4 | run past
        gate-up-swapped | ,ff=relu | 2 | 2 | 4 | no gate
        output-scale:variant=missing | | 2 | 2 | 4 | not tied
        partial-norm:variant=last | | 2 | 2 | 4 | size below 48
        incomplete-all-reduce:above=672 | | 2 | 2 | 4 | have 672 elements
        double-all-reduce averaged-all-reduce@decoder | | 2 | 2 | 4 | same step
        head-order head-order:rank=1 | | 2 | 2 | 4 | same step
        cache-position position-bias-offset@decoder | | 2 | 2 | 4 | cancel
        wrong-split-axis:variant=round-robin,weight=wi wrong-split-axis:variant=round-robin,weight=wo | ,ff=relu | 2 | 2 | 4 | cancel
        rope-position | | 2 | 2 | 4 | Llama-style
        kv-head-mapping | | 2 | 2 | 4 | Llama-style
        row-bias-repeated | | 2 | 2 | 4 | Llama-style
        position-bias-offset | -llama | 2 | 2 | 4 | only a T5
        bucket-direction | -llama | 2 | 2 | 4 | only a T5
        kv-head-mapping | -llama | 2 | 2 | 4 | lower --tp
        kv-head-mapping | -llama,kv_heads=6 | 2 | 2 | 4 | grouped heads
        kv-head-mapping:variant=shard | -llama | 2 | 2 | 4 | try --tp 6
        kv-head-mapping:variant=shard | -llama | 4 | 2 | 4 | try --tp 6
        rope-position | -llama | 2 | 2 | 1 | --max-new-tokens 2 or more
        rope-position:variant=bf16 | -llama | 2 | 2 | 251 | ends at 256
        rope-position:variant=interleaved | -llama,d_kv=2 | 2 | 2 | 4 | one pair
        rope-position cache-position | -llama | 2 | 2 | 4 | same step
        rope-position@model.layers.2 | -llama | 2 | 2 | 4 | has 2 blocks
        row-bias-repeated | -qwen2 | 2 | 2 | 4 | no bias
        row-bias-repeated:variant=n-1 | -llama,bias=true | 2 | 2 | 4 | --tp 3 or more
        wrong-shard:rank=1,weight=k | -llama | 6 | 2 | 4 | copies of one
        wrong-split-axis:weight=v | -llama | 3 | 2 | 4 | the 2 key/value heads
        output-scale:variant=missing | -qwen2 | 2 | 2 | 4 | no scale
        output-scale:variant=missing | -mt5,tied=true | 2 | 2 | 4 | no scale
        residual-before-reduce | -gemma2 | 2 | 2 | 4 | norms each sum
        row-bias-repeated | -phi3 | 2 | 2 | 4 | no bias
        position-bias-offset | -qwen3 | 2 | 2 | 4 | only a T5
        rope-position | -umt5 | 2 | 2 | 4 | Llama-style
        rope-position | -mistral,window=1 | 2 | 2 | 4 | sees only itself
        mask-ignored | -mistral,window=1 | 2 | 2 | 4 | sees only itself
        rope-position:variant=interleaved | -phi3,rotary_part=0.25 | 2 | 2 | 4 | one pair
        attention-scale:rank=2 | | 2 | 2 | 4 | no rank 2
        attention-scale:steps=prefill@decoder.block.0.layer.0 | | 2 | 2 | 4 | sees one key
        attention-mask | | 2 | 2 | 4 | at most 4 keys
        attention-mask:size=6 | -mistral | 2 | 2 | 4 | at most 6 keys
        attention-mask@encoder | | 2 | 2 | 9 | such as decoder.block.0
        attention-mask:variant=acausal | | 2 | 2 | 4 | Llama-style
        attention-mask:variant=top-left | -llama | 2 | 2 | 1 | --max-new-tokens 2 or more
        attention-mask:variant=missing,start=10 | -llama | 2 | 2 | 4 | ends with 10 positions
        kv-cache:start=18446744073709551615,count=9 | | 2 | 2 | 4 | ends with 4 positions
        kv-cache:variant=row | | 2 | 1 | 4 | two or more prompts
        rope-frequencies | | 2 | 2 | 4 | Llama-style
        rope-frequencies:theta=1e6 | -qwen2 | 2 | 2 | 4 | own theta
        rope-frequencies:variant=unscaled | -llama | 2 | 2 | 4 | no rope_scaling
        rope-frequencies:variant=share,share=0.2 | -llama | 2 | 2 | 4 | no pair
        rope-frequencies:variant=share,share=0.8 | -phi3 | 2 | 2 | 4 | in the model too
        rope-frequencies:variant=share,share=1 | -phi3,rope_scaling=longrope | 2 | 2 | 4 | smaller share
        qk-permutation | | 2 | 2 | 4 | Llama-style
        qk-permutation | -llama,d_kv=2 | 2 | 2 | 4 | wider heads
        missing-bias | | 2 | 2 | 4 | has a bias
        missing-bias:weight=o | -qwen2 | 2 | 2 | 4 | has a bias
        missing-bias:weight=o,rank=1 | -llama,bias=true | 2 | 2 | 4 | leave out rank
        norm-epsilon:value=1e-6 | | 2 | 2 | 4 | own epsilon
        wrong-weight | ,blocks=1 | 2 | 2 | 4 | no other block
        wrong-weight:from=2 | | 2 | 2 | 4 | from below 2
        wrong-weight:from=1@encoder.block.1 | | 2 | 2 | 4 | its own weight
        unloaded-weights:weight=k,start=16 | -llama | 2 | 2 | 4 | has 16 rows
        stale-buffer@encoder.block.0.layer.0 | | 2 | 2 | 4 | matches no checkpoint
        stale-buffer:start=96,steps=cached | -llama | 2 | 2 | 4 | have 96 elements
        stale-buffer:variant=term,rank=2 | | 2 | 2 | 4 | no rank 2
        ranks-disagree | | 1 | 2 | 4 | --tp 2 or more
        ranks-disagree:step=4 | | 2 | 2 | 4 | last step is 3
        head-order:variant=swapped,second=3 | | 2 | 2 | 4 | has 3 heads
        partial-norm:variant=shards | | 1 | 2 | 4 | --tp 2 or more
        position-bias-offset:rank=0 | | 2 | 2 | 4 | another rank
        position-bias-offset:steps=prefill@decoder | | 2 | 2 | 4 | leave out steps
        dropped-rank:steps=cached@encoder | | 2 | 2 | 4 | no cached steps
        dropped-rank:steps=cached | | 2 | 2 | 1 | --max-new-tokens 2 or more
        dropped-rank:steps=cached double-all-reduce | | 2 | 2 | 4 | same step";
    for [faults, overrides, tp, batch, new_tokens, expected] in rows(table) {
        let settings = Settings {
            max_new_tokens: new_tokens.parse().unwrap(),
            ..settings(tp.parse().unwrap(), &Vec::from_iter(faults.split(' ')))
        };
        let result = check(
            &tiny(overrides),
            &settings,
            &prompts()[..batch.parse().unwrap()],
        );
        let error = result.expect_err(faults).to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn faults_that_changed_nothing_are_refused_after_the_run() {
    let mut model = tiny("");
    model.config.eos_tokens = vec![record(2, &[]).trace.inputs.output_ids.unwrap()[[0, 0]] as u32];
    // The first prompt ends at position 4, which is element 192.
    for (fault, batch, expected) in [
        ("cache-position", 1, "--ignore-eos"),
        ("head-order:steps=cached", 1, "--ignore-eos"),
        ("ranks-disagree:step=1", 1, "--ignore-eos"),
        (
            "norm-epsilon:value=1.0001e-6@encoder.block.0.layer.0",
            1,
            "larger value",
        ),
        (
            "incomplete-all-reduce:start=192,count=144",
            2,
            "only padding",
        ),
        (
            "token-selection:variant=padding",
            2,
            "every logit is negative",
        ),
    ] {
        let settings = Settings {
            ignore_eos: false,
            ..settings(2, &[fault])
        };
        let error = Recorded::new(&model, &settings, &prompts()[..batch])
            .err()
            .unwrap();
        assert!(error.to_string().contains(expected), "{error}");
    }
}
