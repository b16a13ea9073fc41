//! A child that answers requests over its standard input and output.

use std::io::{BufReader, BufWriter};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::output::{Echo, Relay};
use super::process_tree::POLL;
use super::status::Status;
use super::supervisor::{Ended, start};
use crate::support::signals::Cleanup;

/// The longest wait for the status of a child that has closed its pipes.
const LAST_WORDS: Duration = Duration::from_secs(5);

/// On drop, and on an interruption, it ends with every process that it started.
pub struct Helper {
    pub input: BufWriter<ChildStdin>,
    pub output: BufReader<ChildStdout>,
    stderr: Option<Relay>,
    cleanup: Option<Cleanup>,
    child: Child,
}

impl Helper {
    pub fn start(mut command: Command, echo: Echo) -> Result<Self> {
        let (mut child, cleanup) = start(command.stdin(Stdio::piped()))?;
        let pipes = child.stdin.take().zip(child.stdout.take());
        let (input, output) = pipes.context("a child process has no pipe")?;
        Ok(Self {
            input: BufWriter::new(input),
            output: BufReader::new(output),
            stderr: Some(Relay::start(child.stderr.take(), echo)?),
            cleanup: Some(cleanup),
            child,
        })
    }

    /// How it ended, once its pipes have failed.
    pub fn ending(&mut self) -> Ended {
        let start = Instant::now();
        while matches!(self.child.try_wait(), Ok(None)) && start.elapsed() < LAST_WORDS {
            thread::sleep(POLL);
        }
        let status = self.child.try_wait().ok().flatten().map(Status::from);
        self.cleanup = None;
        let stderr = self.stderr.take().map(Relay::finish).unwrap_or_default();
        Ended { status, stderr }
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        self.cleanup = None;
        // Not `wait`: a process that is stuck in a driver outlives even SIGKILL.
        let _ = self.child.try_wait();
    }
}
