//! Runs one command to its end, or to its deadline.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::thread;

use anyhow::{Context, Result};
use rustix::process::Signal;

use super::output::{Echo, Relay};
use super::process_tree::{POLL, ProcessTree};
use super::status::Status;
use super::system;
use crate::support::signals::Cleanup;

/// How a command ended.
#[derive(Debug)]
pub struct Ended {
    /// Absent if it had to be stopped.
    pub status: Option<Status>,
    /// The end of its standard error.
    pub stderr: String,
}

/// Starts `command` with pipes for its output. The cleanup ends all that it starts in turn.
pub(super) fn start(command: &mut Command) -> Result<(Child, Cleanup)> {
    command.process_group(0);
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    system::end_with_parent(command, Signal::TERM);
    Cleanup::of(|| {
        let (child, tree) = ProcessTree::spawn(command)
            .with_context(|| format!("cannot start {:?}", command.get_program()))?;
        Ok((child, move || tree.end()))
    })
}

/// Runs `command`, with no input, until it ends or `is_overdue` says so. Afterwards, and after an
/// interruption, no process that it started remains. Fails only if it cannot be started.
pub fn run(
    mut command: Command,
    echo: Echo,
    mut is_overdue: impl FnMut() -> bool,
) -> Result<Ended> {
    let (mut child, cleanup) = start(command.stdin(Stdio::null()))?;
    let stdout = Relay::start(child.stdout.take(), echo)?;
    let stderr = Relay::start(child.stderr.take(), echo)?;

    let status = loop {
        match child
            .try_wait()
            .context("cannot wait for a child process")?
        {
            Some(status) => break Some(status.into()),
            None if is_overdue() => break None,
            None => thread::sleep(POLL),
        }
    };
    // What a launcher says of being stopped is no news of why it hung.
    let before_stop = status.is_none().then(|| stderr.so_far());
    drop(cleanup);
    // Not `wait`: a process that is stuck in a driver outlives even SIGKILL.
    let _ = child.try_wait();
    stdout.finish();
    Ok(Ended {
        status,
        stderr: before_stop.unwrap_or(stderr.finish()),
    })
}
