use approx::assert_abs_diff_eq;
use ndarray::{ArrayView1, ArrayView2, Zip};

use super::backend::{AttentionPlan, Backend, Cpu, Norm, Weight};
use super::jitter::Jitter;
use super::{F32Pass, unit_roundoff};
use crate::model::Model;
use crate::model::architecture::Activation;
use crate::outcome::Verdict;
use crate::reference::{Batch, Matrix, Sequence, graph};
use crate::run::fixtures::{Dump, case, is_block};
use crate::support::dtype::Precision;

#[test]
fn jitter_moves_values_evenly_within_one_roundoff() {
    let unit = unit_roundoff(Precision::Bf16);
    let moves = (0..20_000)
        .map(|seed| (Jitter::rounding(Precision::Bf16, seed).round(1.7) / 1.7 - 1.0) / unit);
    let moves = ndarray::Array1::from_iter(moves);
    assert!(moves.iter().all(|size| size.abs() <= 1.001));
    assert_abs_diff_eq!(moves.mean().unwrap(), 0.0, epsilon = 0.02);
    assert_abs_diff_eq!(moves.std(0.0), 3.0_f32.powf(-0.5), epsilon = 0.02);
}

#[test]
fn a_pass_that_reuses_earlier_positions_gives_the_logits_of_a_fresh_one() {
    for name in [
        "seeded:tiny",
        "seeded:tiny-qwen2",
        "seeded:tiny-gemma2,window=2",
    ] {
        let model = Model::open(name, None).unwrap();
        let graph = graph(&model.config);
        let batch = |rows: [&[u32]; 2]| {
            let fed = Sequence::padded(&[(0, rows[0].to_vec()), (2, rows[1].to_vec())], 0);
            let prompts = Sequence::padded(&[(0, vec![9, 8, 1]), (0, vec![7, 1])], 0);
            let chosen = fed.ids.mapv(|_| None);
            let sequences = graph.start_token.map(|_| prompts).into_iter().chain([fed]);
            let sequences = sequences.collect();
            Batch {
                sequences,
                chosen,
                prefill: usize::MAX,
            }
        };
        let mut pass = F32Pass::new(
            &graph,
            &model.weights,
            batch([&[3, 4, 5, 6, 7], &[8, 9, 10]]),
        );
        pass.walk_to(graph.logits()).unwrap();
        // One row parts from the first pass before the positions that are asked for.
        let longer = batch([&[3, 4, 5, 6, 7, 11], &[8, 20, 10, 12]]);
        let reused = pass.logits_from(longer.clone(), 4).unwrap();
        let fresh = F32Pass::new(&graph, &model.weights, longer).walk_to(graph.logits());
        let fresh = fresh
            .unwrap()
            .rank(0)
            .select(ndarray::Axis(0), &[4, 5, 10, 11]);
        assert_eq!(reused.dim(), fresh.dim());
        Zip::from(&reused)
            .and(&fresh)
            .for_each(|a, b| assert_abs_diff_eq!(a, b, epsilon = 1e-3));
    }
}

/// The CPU's kernels, of which the named one is 10% off.
#[derive(Debug)]
struct Broken(&'static str);

impl Broken {
    fn factor(&self, kernel: &str) -> f32 {
        if self.0 == kernel { 1.1 } else { 1.0 }
    }
}

impl Backend for Broken {
    fn rotate(&self, plan: &AttentionPlan, qk: [&Matrix; 2]) -> Option<[Matrix; 2]> {
        Cpu.rotate(plan, qk)
    }

    fn linear(&self, inputs: &[(ArrayView2<f32>, Jitter)], weight: &Weight) -> Vec<Matrix> {
        // Only a batch of replays reaches the kernel for many rows.
        let factor = self.factor("linear")
            * if inputs.len() > 1 {
                self.factor("batched")
            } else {
                1.0
            };
        Vec::from_iter(Cpu.linear(inputs, weight).into_iter().map(|y| y * factor))
    }

    fn attend(&self, plan: &AttentionPlan, qkv: [&Matrix; 3], jitter: Jitter) -> Matrix {
        Cpu.attend(plan, qkv, jitter) * self.factor("attend")
    }

    fn rms_norm(&self, x: &Matrix, norm: &Norm, jitter: Jitter) -> Matrix {
        Cpu.rms_norm(x, norm, jitter) * self.factor("norm")
    }

    fn activate(
        &self,
        kind: Activation,
        x: &Matrix,
        up: Option<&Matrix>,
        jitter: Jitter,
    ) -> Matrix {
        Cpu.activate(kind, x, up, jitter) * self.factor("activate")
    }

    fn soft_cap(&self, x: &Matrix, cap: f32, jitter: Jitter) -> Matrix {
        Cpu.soft_cap(x, cap, jitter) * self.factor("cap")
    }

    fn log_probability(&self, logits: ArrayView1<f32>, token: usize, jitter: Jitter) -> f32 {
        Cpu.log_probability(logits, token, jitter)
    }
}

#[test]
fn a_wrong_kernel_is_difftests_own_error_and_never_the_engines_bug() {
    static KERNELS: [Broken; 6] = [
        Broken("linear"),
        Broken("batched"),
        Broken("attend"),
        Broken("norm"),
        Broken("activate"),
        Broken("cap"),
    ];
    let complete = Dump::of(case("tiny-gemma2", 2, &[]));
    let sparse = Dump::of(case("tiny", 2, &[])).keep(|name, _| is_block(name));
    for (mut dump, kernels) in [(complete, &KERNELS[..]), (sparse, &KERNELS[..5])] {
        assert_eq!(dump.judge().verdict, Verdict::Consistent);
        for kernel in kernels {
            dump.options.backend = std::sync::Arc::new(Broken(kernel.0));
            let error = dump
                .try_judge()
                .map(|report| report.verdict)
                .unwrap_err()
                .to_string();
            assert!(
                error.contains("difftest's own error"),
                "{kernel:?}: {error}"
            );
        }
    }
}
