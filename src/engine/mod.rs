//! The tensor-parallel engine under test: one forward pass over a [`device::Device`] and a
//! [`transport::Transport`], with faults injected where the real bugs would be.

mod batch;
pub mod device;
mod fault;
mod forward;
mod generate;
mod job;
mod layers;
mod rank;
#[cfg(test)]
mod tests;
pub mod transport;

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::model::Model;
use crate::support::dtype::Dtype;
use crate::support::layers::Layers;
use crate::support::limits;
pub use batch::Padding;
use device::DeviceKind;
use fault::Plan;
pub use fault::{Fault, NoEffect};
pub use job::{NO_MPI, serve, supervise};
use transport::Transport;

/// How the engine runs.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Settings {
    /// The number of ranks.
    pub tp: usize,
    /// The format of weights, activations and collectives.
    pub dtype: Dtype,
    pub device: DeviceKind,
    pub max_new_tokens: usize,
    /// Keep decoding past the end token.
    pub ignore_eos: bool,
    /// By default left. An encoder's prompts are always padded on the right.
    pub padding: Option<Padding>,
    pub faults: Vec<Fault>,
    /// The only blocks to run. Each takes the result of the last one that ran.
    pub layers: Option<Layers>,
    /// The longest time in which no rank makes progress.
    pub timeout: Duration,
}

impl Settings {
    fn runs(&self, block: usize) -> bool {
        (self.layers.as_ref()).is_none_or(|layers| layers.contains(block))
    }
}

/// Refuses whatever can be refused without running. Reads no weights.
pub fn check(model: &Model, settings: &Settings, prompts: &[Vec<u32>]) -> Result<()> {
    let (config, tp) = (&model.config, settings.tp);
    ensure!(
        (1..=limits::RANKS).contains(&tp),
        "--tp is {tp}: use 1 to {} ranks",
        limits::RANKS
    );
    for (units, what) in [
        (config.sizes.heads, "attention heads"),
        (config.sizes.d_ff, "feed-forward columns"),
        (config.sizes.vocab_size, "tokens"),
    ] {
        ensure!(
            tp <= units,
            "--tp {tp} is more ranks than the model's {units} {what}: use --tp {units} or less"
        );
    }
    ensure!(
        !settings.timeout.is_zero(),
        "--timeout is 0: give the ranks time to meet"
    );
    ensure!(
        config.start_token.is_none() || settings.padding != Some(Padding::Left),
        "--padding left is for Llama-style models, and a T5 is padded on the right: leave it out"
    );
    if let Some(layers) = &settings.layers {
        layers.check(
            config
                .stacks
                .iter()
                .map(|stack| stack.blocks())
                .max()
                .unwrap_or(0),
        )?;
    }
    batch::check(config, prompts, settings.max_new_tokens)?;
    Plan::new(config, settings, prompts).map(drop)
}

/// As [`supervise`], but on threads of this process, for a program that cannot run as a rank.
pub fn run(
    model: &Model,
    settings: &Settings,
    prompts: &[Vec<u32>],
    trace_folder: &Path,
) -> Result<()> {
    check(model, settings, prompts)?;
    if let Some(fault) = settings.faults.iter().find(|fault| fault.is_of_process()) {
        bail!("{fault} would end or block this process: run the case with the difftest command");
    }
    let effects = transport::threads::run(settings.tp, settings.timeout, |transport| {
        let work = generate::Work {
            transport,
            member: None,
            model,
            settings,
            prompts,
            folder: trace_folder,
        };
        settings.device.run(settings.dtype, transport.rank(), work)
    })?;
    fault::require_effects(settings, &effects)
}
