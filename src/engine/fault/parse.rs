//! Reading `CAUSE[:KEY=VALUE,…][@PREFIX]`.

use std::str::FromStr;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};

use super::Fault;
use super::bug::{
    BiasOffset, Bug, Channels, Frequencies, Gap, HeadOrder, Held, KvCache, KvMapping, Mask, Reduce,
    Rope, Scale, Selection, Split, StrayRow, Weights,
};
use super::keys::{Keys, lookup};
use super::process::ProcessFaultKind;
use crate::model::architecture::Projection::{Key, Query};

type Reader = fn(&mut Keys) -> Result<Bug>;

const SPAN: &[&str] = &["start", "count"];

/// Every cause, and how its keys are read.
pub const CAUSES: &[(&str, Reader)] = &[
    ("position-bias-offset", |keys| {
        Ok(Bug::PositionBiasOffset(keys.variant(&[
            ("rank", BiasOffset::Rank),
            ("batch", BiasOffset::Batch),
            ("batch-rank0", BiasOffset::BatchOnRank0),
        ])?))
    }),
    ("wrong-split-axis", |keys| {
        let variant = keys.variant(&[
            ("reshape", Split::Reshape),
            ("round-robin", Split::RoundRobin),
            ("head-dim", Split::HeadDim),
        ])?;
        let weights = keys.weights()?;
        Ok(Bug::WrongSplitAxis { variant, weights })
    }),
    ("wrong-shard", |keys| {
        Ok(Bug::WrongShard {
            rank: keys.number("rank")?,
            from: keys.number("from")?,
            weights: keys.weights()?,
        })
    }),
    ("fused-split", |_| Ok(Bug::FusedSplit)),
    ("uneven-split", |_| Ok(Bug::UnevenSplit)),
    ("qk-permutation", |keys| {
        let table: [(_, &[_]); 5] = [
            ("qk", &[Query, Key]),
            ("q", &[Query]),
            ("k", &[Key]),
            ("q_proj", &[Query]),
            ("k_proj", &[Key]),
        ];
        let named = keys.choice("weight", &table)?.unwrap_or(table[0].1);
        Ok(Bug::QkPermutation(Weights::Named(named)))
    }),
    ("missing-bias", |keys| Ok(Bug::MissingBias(keys.weights()?))),
    ("wrong-weight", |keys| {
        Ok(Bug::WrongWeight {
            weights: keys.weights()?,
            from: keys.number("from")?,
        })
    }),
    ("unloaded-weights", |keys| {
        Ok(Bug::UnloadedWeights {
            weights: keys.weights()?,
            axis: (keys.choice("axis", &[("rows", 0), ("columns", 1)])?).unwrap_or(0),
            span: keys.span()?,
        })
    }),
    ("head-order", |keys| {
        let variant = keys.variant_with_keys(&[
            ("reversed", &[], |_| Ok(HeadOrder::Reversed)),
            ("rotated", &[], |_| Ok(HeadOrder::Rotated)),
            ("interleaved", &[], |_| Ok(HeadOrder::Interleaved)),
            ("swapped", &["first", "second"], |keys| {
                let (first, second) = (keys.number("first")?, keys.number("second")?);
                let first = first.unwrap_or(usize::from(second == Some(0)));
                let second = second.unwrap_or(usize::from(first == 0));
                ensure!(
                    first != second,
                    "first and second are both {first}: name two heads"
                );
                Ok(HeadOrder::Swapped(first, second))
            }),
            ("shuffled", &["seed"], |keys| {
                Ok(HeadOrder::Shuffled(keys.number("seed")?.unwrap_or(0)))
            }),
        ]);
        variant.map(Bug::HeadOrder)
    }),
    ("attention-scale", |keys| {
        Ok(Bug::AttentionScale(keys.factor()? as f32))
    }),
    ("attention-mask", |keys| {
        let variant = keys.variant_with_keys(&[
            ("window", &["size"], |keys| {
                Ok(Mask::Window(keys.positive("size")?.unwrap_or(4)))
            }),
            ("top-left", &[], |_| Ok(Mask::TopLeft)),
            ("acausal", &[], |_| Ok(Mask::Acausal)),
            ("missing", SPAN, |keys| keys.span().map(Mask::Missing)),
        ]);
        variant.map(Bug::AttentionMask)
    }),
    ("kv-cache", |keys| {
        let variant = keys.variant_with_keys(&[
            ("zeros", SPAN, |keys| {
                Ok(KvCache::Holds(Held::Zeros, keys.span()?))
            }),
            ("nan", SPAN, |keys| {
                Ok(KvCache::Holds(Held::Nan, keys.span()?))
            }),
            ("row", SPAN, |keys| {
                Ok(KvCache::Holds(Held::NextRow, keys.span()?))
            }),
            ("shifted", &[], |_| Ok(KvCache::Shifted)),
        ]);
        variant.map(Bug::KvCache)
    }),
    ("gate-up-swapped", |_| Ok(Bug::GateUpSwapped)),
    ("missing-all-reduce", |keys| {
        let rank = keys.number("rank")?;
        Ok(Bug::Reduce(Reduce::Missing { rank }))
    }),
    ("double-all-reduce", |_| Ok(Bug::Reduce(Reduce::Double))),
    ("averaged-all-reduce", |_| Ok(Bug::Reduce(Reduce::Averaged))),
    ("dropped-rank", |keys| {
        let rank = keys.number("rank")?;
        Ok(Bug::Reduce(Reduce::Dropped { rank }))
    }),
    ("incomplete-all-reduce", |keys| {
        Ok(Bug::Reduce(Reduce::Incomplete(Gap {
            span: keys.span()?,
            above: keys.number("above")?.unwrap_or(0),
        })))
    }),
    ("residual-before-reduce", |_| {
        Ok(Bug::Reduce(Reduce::WithResidual))
    }),
    ("row-bias-repeated", |keys| {
        let but_first = keys.variant(&[("n", false), ("n-1", true)])?;
        Ok(Bug::Reduce(Reduce::WithBias { but_first }))
    }),
    ("stale-buffer", |keys| {
        let variant = keys.variant_with_keys(&[
            ("held", SPAN, |keys| {
                let span = keys.span()?;
                Ok(Reduce::StaleStretch(Gap { span, above: 0 }))
            }),
            ("term", &["rank"], |keys| {
                let rank = keys.number("rank")?;
                Ok(Reduce::StaleTerm { rank })
            }),
        ]);
        variant.map(Bug::Reduce)
    }),
    ("kv-head-mapping", |keys| {
        let ways = [("modulo", KvMapping::Modulo), ("shard", KvMapping::Shard)];
        Ok(Bug::KvHeadMapping(keys.variant(&ways)?))
    }),
    ("rope-position", |keys| {
        let variant = keys.variant(&[
            ("offset", Rope::Offset(1)),
            ("restart", Rope::Restart),
            ("bf16", Rope::Bf16),
            ("interleaved", Rope::Interleaved),
        ])?;
        Ok(Bug::RopePosition(match (variant, keys.get("by")) {
            (variant, None) => variant,
            (Rope::Offset(_), Some(by)) => Rope::Offset(
                (by.parse().ok().filter(|&by| by != 0))
                    .with_context(|| format!("by is {by:?}: give a whole number other than 0"))?,
            ),
            (_, Some(_)) => bail!("by needs variant=offset"),
        }))
    }),
    ("rope-frequencies", |keys| {
        let variant = keys.variant_with_keys(&[
            ("theta", &["theta"], |keys| {
                let theta = keys.real("theta", "above 1", |theta| theta > 1.0)?;
                Ok(Frequencies::Theta(theta))
            }),
            ("linear", &["factor"], |keys| {
                keys.factor().map(Frequencies::Linear)
            }),
            ("unscaled", &[], |_| Ok(Frequencies::Unscaled)),
            ("share", &["share"], |keys| {
                let share = keys.real("share", "above 0 and at most 1", |x| x > 0.0 && x <= 1.0)?;
                Ok(Frequencies::Share(share.unwrap_or(0.5)))
            }),
        ]);
        variant.map(Bug::RopeFrequencies)
    }),
    ("vocab-mask", |keys| {
        let rows = [("first-row", StrayRow::First), ("clamp", StrayRow::Nearest)];
        Ok(Bug::VocabMask(keys.variant(&rows)?))
    }),
    ("cache-position", |_| Ok(Bug::CachePosition)),
    ("bucket-direction", |_| Ok(Bug::BucketDirection)),
    ("mask-ignored", |_| Ok(Bug::MaskIgnored)),
    ("output-scale", |keys| {
        let scales = [
            ("missing", Scale::Missing),
            ("inverted", Scale::Inverted),
            ("applied", Scale::Applied),
        ];
        Ok(Bug::OutputScale(keys.choice("variant", &scales)?))
    }),
    ("partial-norm", |keys| {
        let channels = keys.variant_with_keys(&[
            ("rank", &["over"], |_| Ok(Channels::Rank)),
            ("last", &["size", "over"], |keys| {
                Ok(Channels::Last(keys.positive("size")?.unwrap_or(512)))
            }),
            ("shards", &[], |_| Ok(Channels::Shards)),
        ])?;
        let over_part = channels == Channels::Shards
            || keys.choice("over", &[("all", false), ("part", true)])? == Some(true);
        Ok(Bug::PartialNorm {
            channels,
            over_part,
        })
    }),
    ("norm-epsilon", |keys| {
        let value = keys.real("value", "of 0 or more", |value| value >= 0.0)?;
        Ok(Bug::NormEpsilon(value.unwrap_or(1.0) as f32))
    }),
    ("norm-offset", |_| Ok(Bug::NormOffset)),
    ("token-selection", |keys| {
        let ways = [
            ("offset", Selection::Offset),
            ("padding", Selection::Padding),
        ];
        Ok(Bug::TokenSelection(keys.variant(&ways)?))
    }),
    ("ranks-disagree", |keys| {
        Ok(Bug::RanksDisagree {
            rank: keys.number("rank")?,
            step: keys.number("step")?.unwrap_or(0),
        })
    }),
    ("crash", |keys| keys.process_fault(ProcessFaultKind::Crash)),
    ("hang", |keys| keys.process_fault(ProcessFaultKind::Hang)),
    ("abort-at-exit", |keys| {
        keys.process_fault(ProcessFaultKind::AbortAtExit)
    }),
];

impl FromStr for Fault {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        // One flat message, since argument parsers show no more than that.
        parse(text).map_err(|error| anyhow!("cannot inject {text:?}: {error:#}"))
    }
}

fn parse(text: &str) -> Result<Fault> {
    let (text, prefix) = split(text, '@');
    let (cause, keys) = split(text, ':');
    if let Some(prefix) = prefix {
        let plain = |c: char| c.is_ascii_alphanumeric() || c == '_';
        ensure!(
            prefix
                .split('.')
                .all(|segment| !segment.is_empty() && segment.chars().all(plain)),
            "after @ give the first dotted segments of a checkpoint's name, such as encoder.block.1 \
             or model.layers.1"
        );
    }
    ensure!(
        cause != "overflow",
        "overflow is not injected: run a Flan-T5 model with --dtype f16 to see it"
    );
    ensure!(
        cause != "abort-at-exit" || prefix.is_none(),
        "it comes after every checkpoint: leave out the @PREFIX, or inject crash"
    );
    let (cause, read) = lookup("cause", cause, CAUSES)?;

    let mut given: Vec<(String, String)> = Vec::new();
    for pair in keys.into_iter().flat_map(|keys| keys.split(',')) {
        let (key, Some(value)) = split(pair, '=') else {
            bail!("{pair:?} is not KEY=VALUE");
        };
        ensure!(
            given.iter().all(|(other, _)| other != key),
            "{key:?} is given twice"
        );
        given.push((key.into(), value.into()));
    }
    let mut keys = Keys::new(given);
    let bug = read(&mut keys)?;
    let scope = keys.scope(bug)?;
    Ok(Fault {
        cause,
        keys: keys.finish(cause)?,
        prefix: prefix.map(String::from),
        bug,
        scope,
    })
}

fn split(text: &str, separator: char) -> (&str, Option<&str>) {
    match text.split_once(separator) {
        Some((before, after)) => (before.trim(), Some(after.trim())),
        None => (text.trim(), None),
    }
}
