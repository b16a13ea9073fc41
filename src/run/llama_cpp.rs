//! Has llama.cpp's programs recorded, by the script of `tools/llama.cpp` that the binary carries.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::case::{self, Case};
use crate::support::python;
use crate::support::signals::Scratch;

/// Those that generate from a prompt, and then end.
const PROGRAMS: [&str; 3] = ["llama-cli", "llama-completion", "llama-simple"];

/// The command to run in place of `command`, and what to keep until that has ended.
pub fn record(mut command: Command, case: &Case) -> Result<(Command, Option<Scratch>)> {
    let name = Path::new(command.get_program()).file_name();
    let is_known = name.is_some_and(|name| PROGRAMS.iter().any(|known| name == *known));
    let recorder = is_known.then(|| python::unpack("llama.cpp")).transpose()?;
    if let Some(recorder) = &recorder {
        let mut wrapped = Command::new("bash");
        wrapped.arg(std::path::absolute(recorder.path())?.join("llama.cpp/record"));
        wrapped.arg(command.get_program()).args(command.get_args());
        wrapped.current_dir(command.get_current_dir().unwrap_or(Path::new(".")));
        command = wrapped;
    }
    // Any command may run the script itself.
    let tokens = case.capture_tokens.unwrap_or(case::DEFAULT_CAPTURE_TOKENS);
    let mebibytes = case.capture_mib.unwrap_or(case::DEFAULT_CAPTURE_MIB);
    let keep_compiled = u8::from(case.keep_compiled.unwrap_or(false));
    command.envs([
        ("DIFFTEST_CAPTURE_TOKENS", tokens.to_string()),
        ("DIFFTEST_CAPTURE_MIB", mebibytes.to_string()),
        ("DIFFTEST_KEEP_COMPILED", keep_compiled.to_string()),
    ]);
    Ok((command, recorder))
}
