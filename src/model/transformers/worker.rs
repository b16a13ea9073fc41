//! The Python process, and the messages that go to and from it.

use std::env;
use std::io::{BufRead, Read, Write};
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, anyhow, bail};
use ndarray::{Array2, ArrayView2};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::launch::{Echo, Helper, last_lines};
use crate::model::open::Opening;
use crate::model::weights::Part;
use crate::quantisation::Role;
use crate::support::signals::Scratch;
use crate::support::{limits, python};

const PACKAGE: &str = "difftest_worker";
const PYTHON_VARIABLE: &str = "DIFFTEST_PYTHON";
/// Set, it lets through what Python prints.
const LOG_VARIABLE: &str = "DIFFTEST_WORKER_LOG";
const NAME: &str = "the transformers reference";

pub struct Worker {
    /// Or why it is gone, which every later request is told.
    helper: Mutex<Result<Helper, String>>,
    python: PathBuf,
    _source: Scratch,
}

/// A line of JSON. The values of a matrix follow it.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Header {
    Value(Value),
    Matrix([usize; 2]),
    Error(String),
    /// It goes on with the request once it has an answer, for a matrix of this shape.
    Need(Need, [usize; 2]),
}

/// What the worker asks in turn, so that quantisation is written once.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Need {
    /// A decoded tensor, by its name.
    Tensor(String, Part),
    /// The matrix, as a product with this decoded tensor, or with another weight, gets it.
    Input(Option<String>),
    /// The matrix `[heads, D]`, as attention gets it.
    Cache(Role),
}

/// It runs while the worker is held, so it must not wait for other work on the thread pool.
pub type Answer<'a> = dyn Fn(Need, Array2<f32>) -> Result<Array2<f32>> + 'a;

#[derive(Serialize)]
struct Message<'a, T> {
    ask: &'a str,
    matrices: Vec<(usize, usize)>,
    #[serde(flatten)]
    arguments: &'a T,
}

impl Worker {
    pub fn start(opening: &Opening) -> Result<Self> {
        let given = env::var_os(PYTHON_VARIABLE).filter(|python| !python.is_empty());
        let python = (given.map(PathBuf::from))
            .or_else(|| opening.python.clone())
            .unwrap_or_else(|| "python3".into());
        let source = python::unpack(PACKAGE)?;
        let mut command = Command::new(&python);
        command.arg(source.path().join(PACKAGE).join("__main__.py"));
        // Kernels from the hub are remote code too.
        command.env("USE_HUB_KERNELS", "0");
        command.env("NVIDIA_TF32_OVERRIDE", "0");
        // Its threads would spin while ours compute.
        command.env("OMP_WAIT_POLICY", "PASSIVE");
        // Faulting in every large tensor in small pages takes as long as computing it.
        command.env("THP_MEM_ALLOC_ENABLE", "1");
        command.envs((!opening.trust_remote_code).then_some(("HF_HUB_OFFLINE", "1")));
        let echo = env::var_os(LOG_VARIABLE).map_or(Echo::Off, |_| Echo::On);
        let helper = Helper::start(command, echo).map_err(|error| {
            anyhow!(
                "{NAME} needs Python: {error:#}. Install Python with torch and transformers, and \
                 set {PYTHON_VARIABLE} to that interpreter"
            )
        })?;
        Ok(Self {
            helper: Mutex::new(Ok(helper)),
            python,
            _source: source,
        })
    }

    pub fn value<T: DeserializeOwned>(
        &self,
        ask: &str,
        arguments: &impl Serialize,
        answer: &Answer,
    ) -> Result<T> {
        match self.ask(ask, arguments, &[], answer)? {
            (Header::Value(value), _) => serde_json::from_value(value).context(NAME),
            _ => bail!("{NAME} gave a matrix where none was asked for"),
        }
    }

    pub fn matrix(
        &self,
        ask: &str,
        arguments: &impl Serialize,
        inputs: &[ArrayView2<f32>],
        answer: &Answer,
    ) -> Result<Array2<f32>> {
        match self.ask(ask, arguments, inputs, answer)? {
            (Header::Matrix(shape), values) => Ok(Array2::from_shape_vec(shape, values)?),
            _ => bail!("{NAME} gave no matrix"),
        }
    }

    fn ask(
        &self,
        ask: &str,
        arguments: &impl Serialize,
        inputs: &[ArrayView2<f32>],
        answer: &Answer,
    ) -> Result<(Header, Vec<f32>)> {
        let message = Message {
            ask,
            matrices: inputs.iter().map(ArrayView2::dim).collect(),
            arguments,
        };
        let line = serde_json::to_string(&message)? + "\n";
        let mut state = self.helper.lock().unwrap_or_else(PoisonError::into_inner);
        let helper = state.as_mut().map_err(|why| anyhow!(why.clone()))?;
        // A worker that cannot start says why and goes, so a failed write may still have a reply.
        let _ = send(helper, &line, inputs);
        let mut unanswered = None;
        loop {
            match receive(helper) {
                Ok((Header::Need(need, shape), values)) => {
                    let given = Array2::from_shape_vec(shape, values).map_err(Into::into);
                    let _ = match given.and_then(|given| answer(need, given)) {
                        Ok(matrix) => {
                            send(helper, &format!("{:?}\n", matrix.shape()), &[matrix.view()])
                        }
                        Err(error) => {
                            unanswered = Some(error);
                            send(helper, "null\n", &[])
                        }
                    };
                }
                Ok((Header::Error(message), _)) => {
                    return Err(unanswered.unwrap_or_else(|| anyhow!("{NAME}: {message}")));
                }
                Ok(reply) => return unanswered.map_or(Ok(reply), Err),
                Err(_) => {
                    let why = self.obituary(helper);
                    *state = Err(why.clone());
                    bail!(why)
                }
            }
        }
    }

    fn obituary(&self, helper: &mut Helper) -> String {
        let ended = helper.ending();
        let how = ended.status.map(|status| status.to_string());
        let signal = ended.status.and_then(|status| status.signal_name());
        let remedy = match signal.as_deref() {
            Some("SIGKILL") => "That is how Linux ends a process when memory runs out: free some, \
                                or judge a run with fewer or shorter prompts"
                .to_owned(),
            _ => format!(
                "See that it can import torch and transformers, or set {PYTHON_VARIABLE} to an \
                 interpreter that can; {LOG_VARIABLE}=1 shows all that it prints"
            ),
        };
        let said = last_lines(&ended.stderr).pop();
        format!(
            "{NAME}'s worker, {:?}, {}{}. {remedy}",
            self.python,
            how.as_deref().unwrap_or("stopped answering"),
            said.map(|line| format!(" after saying {line:?}"))
                .unwrap_or_default(),
        )
    }
}

fn send(helper: &mut Helper, line: &str, inputs: &[ArrayView2<f32>]) -> std::io::Result<()> {
    helper.input.write_all(line.as_bytes())?;
    for input in inputs {
        let values = input.as_standard_layout();
        let values = values.as_slice().unwrap_or_default();
        helper.input.write_all(bytemuck::cast_slice(values))?;
    }
    helper.input.flush()
}

fn receive(helper: &mut Helper) -> Result<(Header, Vec<f32>)> {
    let header = loop {
        let mut line = Vec::new();
        let mut output = (&mut helper.output).take(limits::HEADER_BYTES);
        if output.read_until(b'\n', &mut line)? == 0 {
            bail!("it has closed its output");
        }
        // A site's start-up code may print a greeting before the worker can prevent it.
        if let Ok(header) = serde_json::from_slice(&line) {
            break header;
        }
    };
    let mut values = Vec::new();
    if let Header::Matrix([rows, columns]) | Header::Need(_, [rows, columns]) = header {
        values.try_reserve_exact(rows.saturating_mul(columns))?;
        values.resize(rows * columns, 0.0);
        (helper.output).read_exact(bytemuck::cast_slice_mut(&mut values))?;
    }
    Ok((header, values))
}
