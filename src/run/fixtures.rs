//! Traces that tests can edit before they are judged.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use anyhow::Result;
use ndarray::{Array3, Axis, concatenate, s};

use crate::case::{Case, Prompts};
use crate::judge::Options;
use crate::model::Model;
use crate::outcome::{Finding, Report};
use crate::report::Folder;
use crate::reproducer;
use crate::support::dtype::Dtype;
use crate::trace::{Inputs, Metadata, Piece, RankWriter, Trace};

/// A run of the engine on two prompts of different lengths, with eleven cached steps.
pub fn case(model: &str, tp: usize, faults: &[&str]) -> Case {
    let prompts = vec![
        vec![7, 200, 31, 1],
        vec![263, 5, 90, 133, 18, 250, 77, 141, 9, 212, 1],
    ];
    Case {
        model: Some(format!("seeded:{model}")),
        prompts: Some(Prompts::Tokens(prompts)),
        tp: Some(tp),
        max_new_tokens: Some(11),
        ignore_eos: Some(true),
        device: Some(crate::case::Device::Cpu),
        inject: faults.iter().map(|&fault| fault.to_owned()).collect(),
        ..Case::default()
    }
}

pub fn run(case: &Case) -> Result<Report> {
    crate::run::run(case, &mut |_, _| Ok(()))
}

pub fn is_block(name: &str) -> bool {
    name.starts_with("encoder") && name.ends_with("layer.1")
        || name.ends_with("layer.2")
        || name.starts_with("model.layers") && name.split('.').count() == 3
}

/// A finding as `checkpoint ranks cause`.
pub fn brief(finding: &Finding) -> String {
    format!(
        "{} {:?} {}",
        finding.checkpoint.as_deref().unwrap_or("-"),
        finding.ranks,
        finding.cause
    )
}

#[derive(Clone)]
pub struct Dump {
    pub model: String,
    pub metadata: Metadata,
    pub inputs: Inputs,
    /// By name and rank, `[batch, position, feature]`.
    pub tensors: BTreeMap<(String, usize), Array3<f32>>,
    /// By name, the positions of each piece that the engine wrote.
    pub pieces: BTreeMap<String, Vec<Range<usize>>>,
    /// By name and rank, the only runs of positions that are written, each with its start and end.
    pub only: BTreeMap<(String, usize), Vec<(usize, usize)>>,
    /// The inputs of ranks after the first.
    pub other_inputs: BTreeMap<usize, Inputs>,
    /// Ranks that leave no mark of having finished.
    pub unfinished: Vec<usize>,
    /// The format to save in.
    pub dtype: Dtype,
    pub options: Options,
}

impl Dump {
    pub fn of(case: Case) -> Self {
        let folder = tempfile::tempdir().unwrap();
        run(&Case {
            save_trace: Some(folder.path().into()),
            ..case.clone()
        })
        .unwrap();
        let trace = Trace::open(folder.path()).unwrap();
        let (mut tensors, mut spans) = (BTreeMap::new(), BTreeMap::new());
        for name in trace.names() {
            for rank in 0..trace.world_size {
                let pieces = trace.pieces(rank, name).unwrap();
                let span = |piece: &Piece| piece.start..piece.start + piece.shape[1];
                spans.insert(name.to_owned(), pieces.iter().map(span).collect());
                let pieces: Vec<_> = pieces
                    .iter()
                    .map(|piece| trace.read(piece).unwrap())
                    .collect();
                let views: Vec<_> = pieces.iter().map(|piece| piece.view()).collect();
                tensors.insert(
                    (name.to_owned(), rank),
                    concatenate(Axis(1), &views).unwrap(),
                );
            }
        }
        let Trace {
            metadata, inputs, ..
        } = trace;
        Self {
            model: case.model.unwrap(),
            metadata,
            inputs,
            tensors,
            pieces: spans,
            only: BTreeMap::new(),
            other_inputs: BTreeMap::new(),
            unfinished: Vec::new(),
            dtype: Dtype::F32,
            options: Options::default(),
        }
    }

    pub fn healthy(tp: usize) -> Self {
        Self::of(case("tiny", tp, &[]))
    }

    pub fn keep(mut self, keep: impl Fn(&str, usize) -> bool) -> Self {
        self.tensors.retain(|(name, rank), _| keep(name, *rank));
        self
    }

    pub fn get(&mut self, name: &str, rank: usize) -> &mut Array3<f32> {
        self.tensors.get_mut(&(name.to_owned(), rank)).unwrap()
    }

    /// Changes one checkpoint on some ranks.
    pub fn edit(mut self, name: &str, ranks: &[usize], edit: impl Fn(&mut Array3<f32>)) -> Self {
        ranks.iter().for_each(|&rank| edit(self.get(name, rank)));
        self
    }

    /// Drops all that comes after a checkpoint, which would show that an edit of it changed nothing.
    pub fn until(self, last: &str) -> Self {
        let graph = crate::reference::graph(&Model::open(&self.model, None).unwrap().config);
        let ids = graph.by_name();
        self.keep(|name, _| ids[name] <= ids[last])
    }

    /// As if only the encoder had run.
    pub fn without_decoder(mut self) -> Self {
        (self.inputs.decoder_input_ids, self.inputs.output_ids) = (None, None);
        self.keep(|name, _| name.starts_with("encoder"))
    }

    /// Keeps only some positions of the checkpoints for which `kept` gives any.
    pub fn at(mut self, kept: impl Fn(&str, usize) -> Option<Vec<(usize, usize)>>) -> Self {
        for (name, rank) in self.tensors.keys() {
            self.only
                .extend(kept(name, *rank).map(|kept| ((name.clone(), *rank), kept)));
        }
        self
    }

    /// Gives each tensor another name, or another rank.
    pub fn moved(mut self, to: impl Fn(&str, usize) -> (String, usize)) -> Self {
        let tensors = std::mem::take(&mut self.tensors);
        self.tensors.extend(
            tensors
                .into_iter()
                .map(|((name, rank), values)| (to(&name, rank), values)),
        );
        let pieces = std::mem::take(&mut self.pieces);
        self.pieces.extend(
            pieces
                .into_iter()
                .map(|(name, spans)| (to(&name, 0).0, spans)),
        );
        self
    }

    /// Changes every checkpoint whose name ends in one of `ends`, on every rank.
    pub fn edit_all(mut self, ends: &[&str], edit: impl Fn(&mut Array3<f32>, usize)) -> Self {
        for ((name, rank), values) in &mut self.tensors {
            if ends.iter().any(|end| name.ends_with(end)) {
                edit(values, *rank);
            }
        }
        self
    }

    /// Puts each rank's share of every row-parallel bias into its partial sums.
    pub fn with_early_biases(mut self, shares: &[f32]) -> Self {
        let model = Model::open(&self.model, None).unwrap();
        for ((name, rank), partial) in &mut self.tensors {
            if let Some(layer) = name.strip_suffix(".partial") {
                let bias = model.weights.read_all(&format!("{layer}.bias")).unwrap();
                *partial += &(bias * shares[*rank]);
            }
        }
        self
    }

    /// Writes the decoder's checkpoints step by step, as the engine did.
    pub fn write(&self, folder: &Path) {
        let last = self
            .tensors
            .keys()
            .map(|(_, rank)| *rank)
            .max()
            .unwrap_or(0);
        for rank in 0..=last {
            let mut writer = RankWriter::create(folder, rank, &self.metadata).unwrap();
            let inputs = if rank == 0 {
                Some(&self.inputs)
            } else {
                self.other_inputs.get(&rank)
            };
            for (name, ids) in inputs.into_iter().flat_map(Inputs::named) {
                writer.record_ids(name, None, ids).unwrap();
            }
            for ((name, _), values) in self.tensors.iter().filter(|((_, owner), _)| *owner == rank)
            {
                let only = self.only.get(&(name.clone(), rank));
                if (name.starts_with("encoder") || name.contains("EncDec")) && only.is_none() {
                    writer
                        .record(name, None, self.dtype, values.view())
                        .unwrap();
                    continue;
                }
                let length = values.dim().1;
                let as_recorded = (self.pieces.get(name).cloned())
                    .filter(|spans| spans.iter().map(Range::len).sum::<usize>() == length);
                let mut done = 0;
                for span in as_recorded.unwrap_or_else(|| (0..length).map(|t| t..t + 1).collect()) {
                    for kept in only.unwrap_or(&vec![(span.start, span.end)]) {
                        let (start, end) = (kept.0.max(span.start), kept.1.min(span.end));
                        if start < end {
                            let own = done + start - span.start..done + end - span.start;
                            writer
                                .record(
                                    name,
                                    Some(start),
                                    self.dtype,
                                    values.slice(s![.., own, ..]),
                                )
                                .unwrap();
                        }
                    }
                    done += span.len();
                }
            }
            match self.unfinished.contains(&rank) {
                true => writer.flush().unwrap(),
                false => writer.finish().unwrap(),
            }
        }
    }

    pub fn try_judge(&self) -> Result<Report> {
        let folder = tempfile::tempdir()?;
        self.write(folder.path());
        let model = Model::open(&self.model, None)?;
        crate::diagnose::examine(
            &model,
            &Trace::open(folder.path())?,
            &self.options,
            &mut |_, _| Ok(()),
            &|_, _| {},
        )
    }

    /// The first finding, by replay of the report's reproducer.
    pub fn reproduced(&self) -> Finding {
        let folder = tempfile::tempdir().unwrap();
        let [trace, out] = ["trace", "report"].map(|name| folder.path().join(name));
        self.write(&trace);
        let case = Case {
            model: Some(self.model.clone()),
            trace: Some(trace),
            ..Case::default()
        };
        let (report, cut) = reproducer::run(&case).unwrap();
        reproducer::write_report(
            Folder::claim(&out).unwrap(),
            &case,
            &report,
            cut.as_ref(),
            false,
        )
        .unwrap();
        reproducer::replay(&out, None, false, 1.0)
            .unwrap()
            .findings
            .remove(0)
    }

    pub fn judge(&self) -> Report {
        self.try_judge().unwrap()
    }

    pub fn first_finding(&self) -> Finding {
        self.judge().findings.into_iter().next().expect("a finding")
    }
}
