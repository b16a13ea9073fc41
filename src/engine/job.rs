//! A run in other processes, so that no rank can take difftest down with it.

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::fault::{self, Effects};
use super::generate::Work;
use super::transport::{Transport, threads};
use super::{Settings, check};
use crate::launch::{Echo, Folder, Launcher, Outcome, RankGroup, Reporter, Status};
use crate::model::Model;

/// The remedy in a build without the `mpi` feature.
pub const NO_MPI: &str = "this difftest was built without MPI: install MPI and libclang (on Debian, \
    libopenmpi-dev, openmpi-bin and libclang-dev), and build it with `--features mpi`";

#[derive(Serialize, Deserialize)]
struct Job {
    model: String,
    revision: Option<String>,
    settings: Settings,
    prompts: Vec<Vec<u32>>,
    trace: OsString,
    is_mpi: bool,
}

/// Decodes `prompts` greedily as one padded batch, and writes the trace into `trace_folder`. Ranks
/// are MPI processes if there is a `launcher`, and otherwise threads of one child process.
/// `progress` is told how many collectives have begun.
///
/// Fails, after writing the trace, if a fault never changed a value.
pub fn supervise(
    model: &Model,
    settings: &Settings,
    prompts: &[Vec<u32>],
    trace_folder: &Path,
    launcher: Option<Launcher>,
    progress: &dyn Fn(u64),
) -> Result<Outcome<Effects>> {
    check(model, settings, prompts)?;
    let job = Job {
        model: model.name.clone(),
        revision: model.revision.clone(),
        settings: settings.clone(),
        prompts: prompts.to_vec(),
        trace: std::path::absolute(trace_folder)?.into(),
        is_mpi: launcher.is_some(),
    };
    // This machine has all of the model that it can get.
    let is_local = launcher.as_ref().is_none_or(|l| *l == Launcher::default());
    let group = RankGroup {
        ranks: settings.tp,
        launcher,
        timeout: settings.timeout,
        env: Vec::from_iter(is_local.then(|| ("HF_HUB_OFFLINE".into(), "1".into()))),
        echo: Echo::On,
    };
    let outcome: Outcome<Effects> = group.run_with_progress("rank", &job, progress)?;
    if let Some(status @ Status::Code(_)) = outcome.failure.as_ref().and_then(|f| f.status)
        && outcome.reached.iter().all(Option::is_none)
    {
        bail!(
            "the ranks could not start, and {status}: see what they printed, and `difftest doctor`"
        );
    }
    if let Some(effects) = outcome.results.iter().cloned().collect::<Option<Vec<_>>>() {
        fault::require_effects(settings, &effects)?;
    }
    Ok(outcome)
}

/// The other end of [`supervise`]: runs this process's ranks.
pub fn serve(folder: &Folder) -> Result<()> {
    let job: Job = folder.job()?;
    let opening = crate::model::Opening::for_engine(job.settings.layers.clone());
    let model = Model::open_for_tokens(&job.model, job.revision.as_deref(), &opening)?;
    if job.is_mpi {
        return job.serve_mpi(folder, &model);
    }
    // The deadline is kept from outside, where it also covers a rank that is stuck.
    let ended = threads::run(job.settings.tp, Duration::MAX, |transport| {
        let rank = transport.rank();
        folder.claim_thread(rank)?;
        folder.serve(rank, |member| job.work(member, transport, rank, &model));
        transport.all_gather(&[])?;
        fault::at_exit(&job.settings, rank);
        Ok(())
    });
    ended.map(drop)
}

impl Job {
    #[cfg(feature = "mpi")]
    fn serve_mpi(&self, folder: &Folder, model: &Model) -> Result<()> {
        let mpi = super::transport::mpi::Mpi::start(self.settings.tp)?;
        let rank = mpi.rank();
        folder.serve(rank, |member| {
            self.work(member, &mpi, mpi.local_rank(), model)
        });
        mpi.finish();
        fault::at_exit(&self.settings, rank);
        Ok(())
    }

    #[cfg(not(feature = "mpi"))]
    fn serve_mpi(&self, _: &Folder, _: &Model) -> Result<()> {
        bail!(NO_MPI)
    }

    fn work(
        &self,
        member: &Reporter,
        transport: &dyn Transport,
        local_rank: usize,
        model: &Model,
    ) -> Result<Effects> {
        let settings = &self.settings;
        let work = Work {
            transport,
            member: Some(member),
            model,
            settings,
            prompts: &self.prompts,
            folder: self.trace.as_ref(),
        };
        settings.device.run(settings.dtype, local_rank, work)
    }
}
