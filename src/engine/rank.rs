//! What one rank works with, and the steps that every layer takes with it.

use std::ops::Range;

use anyhow::{Context, Result};
use ndarray::Array2;

use super::Settings;
use super::batch::Batch;
use super::device::Device;
use super::fault::{Bug, Effects, Injected, Place, Plan};
use super::transport::Transport;
use crate::launch::Reporter;
use crate::model::{Model, shard};
use crate::trace::RankWriter;

pub struct Rank<'a, D: Device> {
    pub device: &'a D,
    pub transport: &'a dyn Transport,
    /// Tells whoever watches the run how far this rank has got.
    pub member: Option<&'a Reporter<'a>>,
    pub model: &'a Model,
    pub settings: &'a Settings,
    pub plan: &'a Plan,
    pub effects: Effects,
    pub trace: RankWriter,
}

impl<'a, D: Device> Rank<'a, D> {
    pub fn index(&self) -> usize {
        self.transport.rank()
    }

    pub fn ranks(&self) -> usize {
        self.transport.ranks()
    }

    /// This rank's part of `units`.
    pub fn share(&self, units: usize) -> Range<usize> {
        shard::share(units, self.ranks(), self.index())
    }

    /// Reads a block of a weight onto the device.
    pub fn load(&self, name: &str, rows: Range<usize>, columns: Range<usize>) -> Result<D::Tensor> {
        self.member.map(Reporter::beat).transpose()?;
        let shape = (rows.len(), columns.len());
        self.device.load(shape, &|band, values| {
            let band = rows.start + band.start..rows.start + band.end;
            (self.model.weights).read_into(name, band, columns.clone(), values)
        })
    }

    /// Adds a checkpoint to the trace, and returns its copy on the host.
    pub fn record(&mut self, name: &str, batch: &Batch, x: &D::Tensor) -> Result<Array2<f32>> {
        let host = self.device.download(x)?;
        let shape = (batch.size(), batch.positions(), host.ncols());
        let values = host.view().into_shape_with_order(shape)?;
        self.trace
            .record(name, batch.start, self.settings.dtype, values)?;
        if let Some(member) = self.member {
            let step = batch.start.map(|step| format!("@{step}"));
            member.reach(&format!("{name}{}", step.unwrap_or_default()))?;
        }
        if let Some(fault) = self.plan.process_fault_after(name) {
            // The ranks meet before and after, so that they leave the same trace in every run.
            self.all_gather(&[0])?;
            fault.trigger(self.index(), self.ranks());
            self.all_gather(&[0])?;
        }
        Ok(host)
    }

    /// The sum of `values` over all ranks.
    pub fn all_reduce(&self, mut values: Array2<f32>) -> Result<Array2<f32>> {
        let flat = values.as_slice_mut().context("a buffer is not row-major")?;
        self.collective(|| self.transport.all_reduce(flat, self.settings.dtype))?;
        Ok(values)
    }

    /// Every rank's `words`, in rank order.
    pub fn all_gather(&self, words: &[u32]) -> Result<Vec<u32>> {
        self.collective(|| self.transport.all_gather(words))
    }

    fn collective<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        match self.member {
            Some(member) => member.collective(call),
            None => call(),
        }
    }

    /// The faults of `place` that act on this rank, in the pass over `batch`.
    pub fn faults(&self, place: Place, batch: &Batch) -> Vec<&'a Injected> {
        let all = self.plan.at(place).iter();
        Vec::from_iter(all.filter(|fault| fault.acts(self.index(), batch)))
    }

    /// The result of a local operation with this rank's faults of `place` in it.
    ///
    /// Until a fault has been seen to change a value, the operation also runs without it.
    pub fn compute(
        &mut self,
        place: Place,
        batch: &Batch,
        operation: impl Fn(&[Bug]) -> Result<D::Tensor>,
    ) -> Result<D::Tensor> {
        let faults = self.faults(place, batch);
        let without = |left_out: Option<&Injected>| {
            let kept = faults.iter().filter(|&&fault| Some(fault) != left_out);
            operation(&Vec::from_iter(kept.map(|fault| fault.bug)))
        };
        let result = without(None)?;
        for &fault in &faults {
            if !self.effects.seen(fault) {
                let other = self.device.download(&without(Some(fault))?)?;
                let changed = batch.differ(&self.device.download(&result)?, &other);
                self.effects.note(fault, changed);
            }
        }
        Ok(result)
    }
}
