//! The hidden commands with which difftest runs itself as ranks, or is measured. None is supported.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Subcommand;

use crate::case::Case;
use crate::engine::{self, device::rate};
use crate::launch::{self, Folder};
use crate::model::{Model, Part};
use crate::support::dtype::Dtype;
use crate::support::text::escape;
use crate::trace::Tensors;

#[derive(Subcommand)]
pub enum Command {
    /// Run one rank under a launcher, and record how it ends
    #[command(hide = true)]
    WrapRank { subcommand: String, folder: PathBuf },
    /// Run ranks of the engine
    #[command(hide = true)]
    Rank { folder: PathBuf },
    /// Run ranks of a sweep of collectives
    #[command(hide = true)]
    Probe { folder: PathBuf },
    /// Print the CPU's peak rate and the engine's in one matrix product, in operations a second
    #[command(hide = true)]
    Rate { rows: u16, terms: u16, outputs: u16 },
    /// Write every weight of a model, in f32 and as a matrix, to a safetensors file
    #[command(hide = true)]
    Weights { model: String, file: PathBuf },
    /// Run one rank of the doctor's trial of MPI
    #[cfg(feature = "mpi")]
    #[command(hide = true)]
    TryMpi { folder: PathBuf },
}

pub fn run(command: Command) -> ExitCode {
    match command {
        Command::WrapRank { subcommand, folder } => {
            return serve(folder, |folder| launch::wrap_rank(&subcommand, folder)).into();
        }
        Command::Rank { folder } => serve(folder, engine::serve),
        Command::Probe { folder } => serve(folder, crate::collectives::serve),
        Command::Rate {
            rows,
            terms,
            outputs,
        } => {
            let [rows, terms, outputs] = [rows, terms, outputs].map(|n| n.clamp(1, 1 << 14).into());
            let rates = || {
                Ok(format!(
                    "{} {}\n",
                    rate::peak()?,
                    rate::product(rows, terms, outputs)?
                ))
            };
            if rates()
                .and_then(|line: String| super::print(&line))
                .is_err()
            {
                return ExitCode::FAILURE;
            }
        }
        Command::Weights { model, file } => {
            if let Err(error) = write_weights(&model, &file) {
                eprintln!("error: {}", escape(&format!("{error:#}")));
                return ExitCode::from(2);
            }
        }
        #[cfg(feature = "mpi")]
        Command::TryMpi { folder } => serve(folder, engine::transport::survey::serve),
    }
    ExitCode::SUCCESS
}

fn write_weights(name: &str, file: &Path) -> anyhow::Result<()> {
    let model = Model::open_as(name, None, &Case::default().opening(None))?;
    let mut tensors = Tensors::default();
    for name in model.weights.names() {
        let values = model.weights.read_whole(name, Part::Values)?;
        tensors.add(name, None, Dtype::F32, values.view())?;
    }
    Ok(std::fs::write(file, tensors.to_bytes(Default::default())?)?)
}

/// An error goes to the difftest that started this one, which shows it.
fn serve<T>(folder: PathBuf, work: impl FnOnce(&Folder) -> anyhow::Result<T>) -> T {
    let folder = Folder(folder);
    work(&folder).unwrap_or_else(|error| folder.give_up(&error))
}
