//! The command line. Each command has a file.

mod capture;
mod collectives;
mod compact;
mod doctor;
mod inspect;
mod internal;
mod layer_by_layer;
mod replay;
mod snapshot;

use std::io::{self, Write};

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand, ValueEnum};

use crate::outcome::Verdict;
use crate::support::text::escape;

/// Tells rounding from bugs in tensor-parallel inference, and finds where a bug begins.
#[derive(Parser)]
#[command(name = "difftest", version)]
#[command(after_help = "Try it, with no download:  difftest layer-by-layer --inject head-order")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    LayerByLayer(Box<layer_by_layer::Arguments>),
    Replay(replay::Arguments),
    Snapshot(snapshot::Arguments),
    Collectives(collectives::Arguments),
    Inspect(inspect::Arguments),
    Compact(compact::Arguments),
    Capture(capture::Arguments),
    Doctor(doctor::Arguments),
    #[command(flatten)]
    Internal(internal::Command),
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
}

/// The exit codes, which users' scripts depend on.
#[derive(Clone, Copy)]
enum Exit {
    Success = 0,
    Bug = 1,
    BadInput = 2,
    Inconclusive = 3,
}

impl From<Verdict> for Exit {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Consistent => Self::Success,
            Verdict::Diverged | Verdict::Failed => Self::Bug,
            Verdict::Inconclusive => Self::Inconclusive,
        }
    }
}

/// Runs the `difftest` binary on the arguments of this process.
pub fn main() -> ExitCode {
    crate::support::allocator::keep_freed_memory();
    crate::support::binary::enter();
    crate::support::signals::survive_file_size_limit();
    let result = match Cli::try_parse() {
        Ok(cli) => match cli.command {
            Command::LayerByLayer(_) if ends_before_its_command() => Ok(complain(
                "error: nothing follows --: name the engine's command, or leave -- out to run \
                 difftest's own engine",
            )),
            Command::Inspect(arguments) => inspect::run(arguments),
            Command::LayerByLayer(arguments) => layer_by_layer::run(*arguments),
            Command::Compact(arguments) => compact::run(arguments),
            Command::Replay(arguments) => replay::run(arguments),
            Command::Snapshot(arguments) => snapshot::run(arguments),
            Command::Capture(arguments) => capture::run(arguments),
            Command::Doctor(arguments) => doctor::run(arguments),
            Command::Collectives(arguments) => collectives::run(arguments),
            Command::Internal(command) => return internal::run(command),
        },
        Err(usage) if usage.use_stderr() => Ok(complain(usage.to_string().trim_end())),
        Err(help) => print(&help.render().ansi().to_string()).map(|()| Exit::Success),
    };
    let exit = result.unwrap_or_else(|error| complain(&format!("error: {error:#}")));
    ExitCode::from(exit as u8)
}

/// Whether the arguments end at the `--` before COMMAND, as `-- $ENGINE` does with no such
/// variable. clap does not tell that from no `--`, so this asks it what one more word would be.
fn ends_before_its_command() -> bool {
    let longer = Cli::try_parse_from(std::env::args_os().chain(["word".into()]));
    matches!(longer.map(|cli| cli.command),
        Ok(Command::LayerByLayer(arguments)) if arguments.command.len() == 1)
}

/// Writes to standard output, in colour only on a terminal and if `NO_COLOR` is unset.
fn print(text: &str) -> Result<()> {
    let mut stdout = anstream::stdout().lock();
    match stdout
        .write_all(text.as_bytes())
        .and_then(|()| stdout.flush())
    {
        // The reader has seen enough, as `head` does. The verdict stands.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write to standard output"),
    }
}

/// Writes a message, which may quote any file or argument, to standard error.
fn complain(message: &str) -> Exit {
    let mut stderr = io::stderr().lock();
    for line in message.split('\n') {
        // If this fails, the exit code is all that is left to tell of it.
        let _ = writeln!(stderr, "{}", escape(&shorten(line)));
    }
    Exit::BadInput
}

/// Cuts the middle out of a line that quotes something huge: the remedy comes last.
fn shorten(line: &str) -> String {
    const EACH_END: usize = 1000;
    if line.len() <= 3 * EACH_END {
        return line.to_owned();
    }
    let head = line.floor_char_boundary(EACH_END);
    let tail = line.ceil_char_boundary(line.len() - EACH_END);
    format!("{}…{}", &line[..head], &line[tail..])
}
