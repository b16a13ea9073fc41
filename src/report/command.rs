//! The shell command that repeats a run.

use super::privacy::{OTHER_HOME, Piece, Private, SECRET};
use super::secrets;
use crate::case::{Case, Prompts};
use crate::launch::Launcher;
use crate::outcome::Report;
use crate::support::text::acts_on_terminal;

/// Linux refuses a longer argument.
const LONGEST_ARGUMENT: usize = 128 * 1024 - 1;
/// The columns after which a command goes on in a new line.
const WIDTH: usize = 96;

/// A command for any POSIX shell, built from flags and their values.
pub struct Command<'a> {
    private: &'a Private,
    /// A flag and its value stay together on a line.
    parts: Vec<String>,
}

impl<'a> Command<'a> {
    pub fn new(subcommand: &str, private: &'a Private) -> Self {
        Self {
            private,
            parts: vec![format!("difftest {subcommand}")],
        }
    }

    /// Repeats the flag for each value.
    pub fn flag(&mut self, name: &str, values: impl IntoIterator<Item = impl ToString>) {
        for value in values {
            let value = value.to_string();
            let joint = if value.starts_with('-') { '=' } else { ' ' };
            self.parts
                .push(format!("--{name}{joint}{}", self.word(&value)));
        }
    }

    /// Words that stand on their own, such as another program's arguments.
    pub fn words(&mut self, words: &[impl AsRef<str>]) {
        let mut previous = "";
        for word in words.iter().map(AsRef::as_ref) {
            let is_flag = previous.starts_with('-') && !previous.contains('=');
            let is_value = is_flag && !word.starts_with('-');
            self.parts
                .push(match is_value && secrets::is_secret(previous, word) {
                    true => variable(SECRET),
                    false => self.word(word),
                });
            previous = word;
        }
    }

    /// A secret or a home folder is written as a variable, which the shell fills in again.
    fn word(&self, text: &str) -> String {
        let pieces = self.private.pieces(text).into_iter();
        let word = pieces.map(|piece| match piece {
            Piece::Public(text) => quote(text),
            Piece::Hidden(name) => variable(name),
        });
        let word: String = word.collect();
        if word.is_empty() {
            "''".to_owned()
        } else {
            word
        }
    }

    pub fn finish(self) -> String {
        let mut lines = Vec::<String>::new();
        for part in self.parts {
            match lines.last_mut() {
                Some(line) if line.len() + 1 + part.len() <= WIDTH => *line += &format!(" {part}"),
                _ => lines.push(part),
            }
        }
        lines.join(" \\\n  ")
    }
}

fn variable(name: &str) -> String {
    match name {
        "HOME" => r#""$HOME""#.to_owned(),
        OTHER_HOME => format!(r#""${{{name}:?set it to the home folder that was left out}}""#),
        // The shell stops if it is not set, where an empty text would make another run.
        _ => format!(r#""${{{name}:?}}""#),
    }
}

/// Control characters go through `printf`, so that pasting them does not act on the terminal. A
/// line break stands as it is: the shell would drop it from what `printf` prints.
pub fn quote(text: &str) -> String {
    if text
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || "_-.,:/@+".contains(c))
    {
        return text.to_owned();
    }
    let needs_printf =
        |c: char| c != '\n' && acts_on_terminal(c) || c == '\u{fffe}' || c == '\u{ffff}';
    let chars: Vec<char> = text.chars().collect();
    let runs = chars.chunk_by(|&a, &b| needs_printf(a) == needs_printf(b));
    let quoted = runs.map(|run| {
        let text = String::from_iter(run);
        if needs_printf(run[0]) {
            let octal: String = text.bytes().map(|byte| format!("\\{byte:03o}")).collect();
            format!(r#""$(printf '{octal}')""#)
        } else {
            format!("'{}'", text.replace('\'', r"'\''"))
        }
    });
    quoted.collect()
}

/// The command for a case. It names the model's commit, and needs no case file.
pub fn of(case: &Case, report: &Report, redact: bool, private: &Private) -> String {
    // Every field is named, so that a new setting cannot be forgotten here.
    let Case {
        model: _,
        revision: _,
        reference,
        // Whoever runs the command must decide that.
        trust_remote_code: _,
        prompts,
        max_new_tokens,
        ignore_eos,
        padding,
        tp,
        dtype,
        activations,
        kv_cache,
        device,
        transport,
        launcher,
        command: engine,
        capture_tokens,
        capture_mib,
        layers,
        effort,
        keep_compiled,
        inject,
        require,
        timeout,
        trace,
        save_trace: _,
        expect: _,
        skip: _,
    } = case;
    let run = &report.run;
    let is_ours = trace.is_none() && engine.is_none();
    let name = |choice: &dyn std::fmt::Debug| format!("{choice:?}").to_lowercase();

    let mut command = Command::new("layer-by-layer", private);
    command.flag("trace", trace.as_ref().map(|path| path.display()));
    // A command that left no trace has named no model.
    let is_named = engine.is_none() || case.model.is_some() || !report.checkpoints.is_empty();
    command.flag("model", is_named.then_some(&run.model));
    command.flag("revision", &run.revision);
    command.flag("reference", reference);
    command.flag("tp", tp.or(is_ours.then_some(run.world_size)));
    command.flag("dtype", dtype.or(is_ours.then_some(run.dtype)));
    command.flag("activations", activations);
    command.flag("kv-cache", kv_cache);
    command.flag("device", device.map(|device| name(&device)));
    command.flag("transport", transport.map(|transport| name(&transport)));
    command.flag("launcher", launcher.as_ref().map(Launcher::typed));
    command.flag("padding", padding.map(|padding| name(&padding)));
    command.flag("max-new-tokens", max_new_tokens);
    if *ignore_eos == Some(true) {
        command.words(&["--ignore-eos"]);
    }
    command.flag("timeout", timeout.map(|timeout| timeout.as_secs_f64()));
    command.flag("capture-tokens", capture_tokens);
    command.flag("capture-mib", capture_mib);
    if *keep_compiled == Some(true) {
        command.words(&["--keep-compiled"]);
    }
    command.flag("inject", inject);
    command.flag("layers", layers);
    command.flag("effort", effort);
    command.flag("require", require);

    let ids = |row: &Vec<u32>| Vec::from_iter(row.iter().map(u32::to_string)).join(",");
    let can_be_passed = |text: &String| !text.contains('\0') && text.len() <= LONGEST_ARGUMENT;
    match prompts.as_ref().filter(|_| !redact) {
        None => {}
        Some(Prompts::Tokens(rows)) => command.flag("input-ids", rows.iter().map(ids)),
        Some(Prompts::Texts(texts)) if texts.iter().all(can_be_passed) => {
            command.flag("prompt", texts);
        }
        Some(Prompts::Texts(_)) => {
            let rows = report.generations.iter();
            command.flag("input-ids", rows.map(|row| ids(&row.prompt_tokens)));
        }
    }
    if let Some(engine) = engine {
        let words = engine
            .words
            .iter()
            .take(if redact { 1 } else { usize::MAX });
        command.words(&["--"]);
        // A case's command runs in the case's folder.
        if let Some(folder) = engine
            .folder
            .as_ref()
            .filter(|folder| folder.file_name().is_some() || folder.ends_with(".."))
        {
            command.words(&[
                "sh",
                "-c",
                r#"cd "$0" && exec "$@""#,
                &folder.to_string_lossy(),
            ]);
        }
        command.words(&Vec::from_iter(words.map(|word| word.to_string_lossy())));
    }
    command.finish()
}
