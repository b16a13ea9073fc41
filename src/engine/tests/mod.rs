//! The engine against itself. Its comparison with the reference is the judge's to test.

mod llama;

use std::time::Duration;

use anyhow::Result;
use ndarray::{Array3, ArrayView3, Axis, concatenate, s};
use tempfile::TempDir;

use super::device::{Cpu, Task};
use super::generate::Work;
use super::transport::threads;
use super::{Settings, check, run};
use crate::model::Model;
use crate::support::dtype::{Dtype, Precision};
use crate::trace::{Decoding, Trace};

pub fn tiny(overrides: &str) -> Model {
    Model::open(&format!("seeded:tiny{overrides}"), None).unwrap()
}

pub fn settings(tp: usize, faults: &[&str]) -> Settings {
    Settings {
        layers: None,
        device: super::device::DeviceKind::Cpu,
        tp,
        dtype: Dtype::F32,
        max_new_tokens: 11,
        ignore_eos: true,
        padding: None,
        faults: faults.iter().map(|fault| fault.parse().unwrap()).collect(),
        timeout: Duration::from_secs(600),
    }
}

pub fn prompts() -> Vec<Vec<u32>> {
    vec![vec![7, 200, 31, 1], vec![263, 5, 90, 133, 18, 250, 1]]
}

/// A finished run.
pub struct Recorded {
    pub trace: Trace,
    _folder: TempDir,
}

impl Recorded {
    pub fn new(model: &Model, settings: &Settings, prompts: &[Vec<u32>]) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        run(model, settings, prompts, folder.path())?;
        Ok(Self {
            trace: Trace::open(folder.path())?,
            _folder: folder,
        })
    }

    /// A rank's checkpoint, with its steps joined.
    pub fn on(&self, rank: usize, name: &str) -> Array3<f32> {
        let pieces = self.trace.pieces(rank, name).unwrap();
        join(
            1,
            pieces.iter().map(|piece| self.trace.read(piece).unwrap()),
        )
    }

    /// The ranks' shards of a checkpoint, side by side.
    pub fn gathered(&self, name: &str) -> Array3<f32> {
        join(
            2,
            (0..self.trace.world_size).map(|rank| self.on(rank, name)),
        )
    }
}

fn join(axis: usize, parts: impl Iterator<Item = Array3<f32>>) -> Array3<f32> {
    let parts = Vec::from_iter(parts);
    concatenate(Axis(axis), &Vec::from_iter(parts.iter().map(|x| x.view()))).unwrap()
}

#[track_caller]
pub fn assert_close(actual: ArrayView3<f32>, expected: ArrayView3<f32>, what: &str) {
    assert_eq!(actual.shape(), expected.shape(), "{what}");
    let error = ((&actual - &expected).pow2().sum() / expected.pow2().sum()).sqrt();
    assert!(error < 1e-4, "{what}: relative error {error}");
}

#[test]
fn every_rank_count_agrees_with_one_rank() {
    for overrides in [
        "",
        ",ff=relu,tied=true,d_ff=37",
        "-llama,kv_heads=6,bias=true",
    ] {
        let model = tiny(overrides);
        let one = Recorded::new(&model, &settings(1, &[]), &prompts()).unwrap();
        for tp in 2..=6 {
            let many = Recorded::new(&model, &settings(tp, &[]), &prompts()).unwrap();
            assert_eq!(many.trace.inputs, one.trace.inputs);
            assert_eq!(many.trace.names(), one.trace.names());
            for name in one.trace.names() {
                let (expected, last) = (one.on(0, name), many.on(tp - 1, name));
                let actual = if name.ends_with(".partial") {
                    (0..tp - 1).fold(last, |sum, rank| sum + many.on(rank, name))
                } else if last.dim() == expected.dim() {
                    last
                } else {
                    many.gathered(name)
                };
                assert_close(actual.view(), expected.view(), &format!("{name} on {tp}"));
            }
        }
    }
}

#[test]
fn weights_that_are_loaded_at_every_step_give_the_same_trace() {
    let settings = settings(2, &["wrong-shard"]);
    for model in ["", ",tied=true", "-qwen2"].map(tiny) {
        let held = Recorded::new(&model, &settings, &prompts()).unwrap();
        let folder = tempfile::tempdir().unwrap();
        let stream = |transport: &threads::Threads| {
            let work = Work {
                transport,
                member: None,
                model: &model,
                settings: &settings,
                prompts: &prompts(),
                folder: folder.path(),
            };
            work.run(&Cpu::with_room(settings.dtype, 0))
        };
        let once = std::mem::take(&mut *model.weights.read.lock().unwrap());
        threads::run(settings.tp, settings.timeout, stream).unwrap();
        for (name, &values) in model.weights.read.lock().unwrap().iter() {
            if name.contains("block.1.layer.1.EncDecAttention") {
                let is_cached = name.ends_with("k.weight") || name.ends_with("v.weight");
                assert_eq!(values == once[name], is_cached, "{name}");
            }
        }
        let streamed = Recorded {
            trace: Trace::open(folder.path()).unwrap(),
            _folder: folder,
        };
        assert_eq!(streamed.trace.names(), held.trace.names());
        assert_eq!(streamed.gathered("lm_head"), held.gathered("lm_head"));
    }
}

#[test]
fn the_size_of_a_trace_is_known_beforehand() {
    for model in ["", "-llama", "-gemma2", "-gemma3", "-phi3"].map(tiny) {
        let settings = settings(2, &[]);
        let prompts = [vec![7, 200, 31], vec![263, 5, 90]];
        let Recorded { trace, _folder } = Recorded::new(&model, &settings, &prompts).unwrap();
        let names = trace.names();
        let pieces = (0..2).flat_map(|rank| names.iter().map(move |name| (rank, name)));
        let pieces = pieces.flat_map(|(rank, name)| trace.pieces(rank, name).unwrap());
        let values: usize = pieces
            .map(|piece| piece.shape.iter().product::<usize>())
            .sum();
        let graph = crate::reference::graph(&model.config);
        let size =
            crate::replay::resources::Size::of_run(&graph, &prompts, settings.max_new_tokens, 2);
        assert_eq!(size.trace(settings.dtype), 4 * values as u64);
    }
}

#[test]
fn a_padded_row_gets_the_logits_that_it_gets_alone() {
    let (model, settings) = (tiny(""), settings(4, &[]));
    let prompts = [prompts()[0].clone(), (2..150).collect()];
    let together = Recorded::new(&model, &settings, &prompts)
        .unwrap()
        .gathered("lm_head");
    for row in 0..2 {
        let alone = Recorded::new(&model, &settings, &prompts[row..=row]).unwrap();
        let expected = alone.gathered("lm_head");
        assert_close(
            together.slice(s![row..=row, .., ..]),
            expected.view(),
            "logits",
        );
    }
}

#[test]
fn a_row_is_padded_once_it_has_ended() {
    let (mut model, mut settings) = (tiny(""), settings(2, &[]));
    let inputs = |model: &Model, settings: &Settings| {
        Recorded::new(model, settings, &prompts())
            .unwrap()
            .trace
            .inputs
    };
    let free = inputs(&model, &settings).output_ids.unwrap();
    model.config.eos_tokens = vec![free[[0, 0]] as u32];
    assert_ne!(free[[0, 0]], free[[1, 0]]);
    assert_eq!(inputs(&model, &settings).output_ids.unwrap(), free);

    settings.ignore_eos = false;
    let ended = inputs(&model, &settings);
    let first_two = s![.., ..2];
    let mask = ended.decoder_attention_mask.unwrap();
    assert_eq!(mask.slice(first_two), ndarray::array![[1, 0], [1, 1]]);
    let expected = ndarray::array![[free[[0, 0]], 0], [free[[1, 0]], free[[1, 1]]]];
    assert_eq!(ended.output_ids.unwrap().slice(first_two), expected);
    assert_eq!(ended.decoder_input_ids.unwrap()[[1, 1]], free[[1, 0]]);
}

#[test]
fn a_trace_holds_every_checkpoint_in_the_format_of_the_run() {
    for dtype in [Dtype::Bf16, Dtype::F16] {
        let settings = Settings {
            dtype,
            ..settings(2, &[])
        };
        let run = Recorded::new(&tiny(",blocks=1"), &settings, &prompts()).unwrap();
        let metadata = &run.trace.metadata;
        assert_eq!(metadata.compute_dtype, Some(Precision::from(dtype)));
        assert_eq!(metadata.decoding, Decoding::Greedy);
        // Three attentions, two gated feed-forwards, two stacks and the head.
        assert_eq!(run.trace.names().len(), 3 * 8 + 2 * 7 + 2 * 2 + 1);
        for name in run.trace.names() {
            let pieces = run.trace.pieces(1, name).unwrap();
            let once = name.starts_with("encoder")
                || name.ends_with("EncDecAttention.k")
                || name.ends_with("EncDecAttention.v");
            assert_eq!(pieces.len(), if once { 1 } else { 11 }, "{name}");
            assert!(pieces.iter().all(|piece| piece.dtype == dtype), "{name}");
        }
    }
}

#[test]
fn logits_that_are_not_numbers_still_decode() {
    let mut model = tiny("");
    model.config.stacks[1].final_norm.epsilon = f32::NAN;
    let run = Recorded::new(&model, &settings(3, &[]), &prompts()).unwrap();
    assert!(run.gathered("lm_head").iter().all(|x| x.is_nan()));
    assert_eq!(
        run.trace.inputs.output_ids.unwrap(),
        ndarray::Array2::<i64>::zeros((2, 11))
    );
}

#[test]
fn impossible_runs_are_refused() {
    for (overrides, tp, new_tokens, prompts, expected) in [
        ("", 0, 1, prompts(), "--tp is 0"),
        ("", 7, 1, prompts(), "6 attention heads"),
        (",d_ff=3", 4, 1, prompts(), "3 feed-forward columns"),
        ("", 2, 0, prompts(), "--max-new-tokens is 0"),
        ("", 2, usize::MAX, prompts(), "use 1 to 32768"),
        ("-llama", 2, 32_768, prompts(), "32774 given and new tokens"),
        ("", 2, 1, vec![], "0 prompts"),
        ("", 2, 1, vec![vec![1], vec![]], "prompt 2 has 0 tokens"),
        ("", 2, 1, vec![vec![264]], "token id 264"),
        ("", 2, 1, vec![vec![1; 300]; 1000], "tokens in a batch"),
    ] {
        let settings = Settings {
            max_new_tokens: new_tokens,
            ..settings(tp, &[])
        };
        let error = check(&tiny(overrides), &settings, &prompts)
            .unwrap_err()
            .to_string();
        assert!(error.contains(expected), "{error}");
    }
}
