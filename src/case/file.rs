//! Case files.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::yaml::{self, Node};
use super::{Case, Command, Prompts, value};
use crate::support::limits;
use crate::support::text;

const KEYS: [&str; 26] = [
    "model",
    "revision",
    "reference",
    "prompts",
    "input_ids",
    "max_new_tokens",
    "ignore_eos",
    "padding",
    "tp",
    "dtype",
    "activations",
    "kv_cache",
    "layers",
    "effort",
    "device",
    "transport",
    "inject",
    "require",
    "timeout",
    "trace",
    "command",
    "capture_tokens",
    "capture_mib",
    "keep_compiled",
    "expect",
    "skip",
];

/// What other tools call a setting, where spelling alone would not lead to ours.
const SYNONYMS: [(&str, &str); 7] = [
    ("tensor_parallel_size", "tp"),
    ("tp_size", "tp"),
    ("world_size", "tp"),
    ("ranks", "tp"),
    ("precision", "dtype"),
    ("faults", "inject"),
    ("max_length", "max_new_tokens"),
];

impl Case {
    /// Reads a case file. Its relative paths start from its own folder.
    pub fn load(path: &Path) -> Result<Self> {
        let folder = path.parent().unwrap_or(Path::new(""));
        let case = read(path).and_then(|text| Self::parse(&text, folder));
        case.with_context(|| format!("case file {}", path.display()))
    }

    pub(super) fn parse(text: &str, folder: &Path) -> Result<Self> {
        let documents = yaml::parse(text)?;
        let entries = match &documents[..] {
            [Node::Table(entries)] => entries,
            [_, _, ..] => bail!("it holds a second document: keep one case in a file"),
            _ => bail!("it holds no settings: write one `key: value` to a line, such as `tp: 2`"),
        };
        let (mut case, mut lines) = (Self::default(), HashMap::new());
        for [key, node] in entries.as_chunks().0 {
            let &Node::Text(ref key, line) = key else {
                bail!("a key is blank, a list or a table: write one `key: value` to a line");
            };
            let key = known_key(key).with_context(|| format!("line {line}"))?;
            if let Some(first) = lines.insert(key, line) {
                bail!("line {line}: {key} is set already on line {first}: keep one");
            }
            let set = case.set(key, node, folder);
            set.with_context(|| format!("line {line}: {key}"))?;
        }
        Ok(case)
    }

    fn set(&mut self, key: &str, node: &Node, folder: &Path) -> Result<()> {
        match key {
            "trace" | "command" if matches!(node, Node::Null(_)) => {
                bail!("it has no value: give one, or remove the key to run difftest's own engine")
            }
            _ if matches!(node, Node::Null(_)) => {}
            "prompts" | "input_ids" if self.prompts.is_some() => {
                bail!("both prompts and input_ids are set: keep one")
            }
            "prompts" => self.prompts = Some(Prompts::Texts(texts(node)?)),
            "input_ids" => self.prompts = Some(Prompts::Tokens(token_rows(node)?)),
            "inject" => self.inject = names(node)?,
            "require" => self.require = names(node)?,
            "model" => self.model = Some(model(name(node)?, folder)),
            "revision" => self.revision = Some(name(node)?.to_owned()),
            "reference" => self.reference = Some(value::reference(name(node)?)?),
            "trace" => self.trace = Some(resolve(name(node)?, folder)),
            "command" => self.command = Some(command(node, folder)?),
            "capture_tokens" => self.capture_tokens = Some(value::capture_tokens(name(node)?)?),
            "capture_mib" => self.capture_mib = Some(value::mebibytes(name(node)?)?),
            "keep_compiled" => self.keep_compiled = Some(value::switch(name(node)?)?),
            "max_new_tokens" => self.max_new_tokens = Some(value::new_tokens(name(node)?)?),
            "ignore_eos" => self.ignore_eos = Some(value::switch(name(node)?)?),
            "padding" => self.padding = Some(value::padding(name(node)?)?),
            "tp" => self.tp = Some(value::ranks(name(node)?)?),
            "dtype" => self.dtype = Some(value::precision(name(node)?)?),
            "activations" => self.activations = Some(value::activations(name(node)?)?),
            "kv_cache" => self.kv_cache = Some(value::kv_cache(name(node)?)?),
            "layers" => self.layers = Some(names(node)?.join(",").parse()?),
            "effort" => self.effort = Some(value::effort(name(node)?)?),
            "device" => self.device = Some(value::device(name(node)?)?),
            "transport" => self.transport = Some(value::transport(name(node)?)?),
            "timeout" => self.timeout = Some(value::seconds(name(node)?)?),
            "expect" => self.expect = Some(value::verdict(name(node)?)?),
            "skip" if matches!(value::switch(name(node)?), Ok(false)) => {}
            "skip" => self.skip = Some(name(node)?.to_owned()),
            _ => bail!("it cannot be set in a case file"),
        }
        Ok(())
    }
}

fn read(path: &Path) -> Result<String> {
    ensure!(
        !path.is_dir(),
        "it is a folder: name a YAML file, or judge a recorded trace with --trace"
    );
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(limits::CASE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| anyhow!("{error}: check the path"))?;
    ensure!(
        bytes.len() as u64 <= limits::CASE_BYTES,
        "it is over the limit of {} bytes: split its prompts over several cases",
        limits::CASE_BYTES
    );
    text::decode(&bytes)
}

fn known_key(typed: &str) -> Result<&'static str> {
    let key = typed.trim().to_lowercase().replace('-', "_");
    let key = if key == "prompt" { "prompts" } else { &key };
    if let Some(known) = KEYS.into_iter().find(|&known| known == key) {
        return Ok(known);
    }
    let shown: String = typed.chars().take(60).collect();
    if ["save_trace", "launcher", "format", "trust_remote_code"].contains(&key) {
        let flag = key.replace('_', "-");
        bail!("{shown} is no key of a case: pass --{flag} on the command line");
    }
    let key: String = key.chars().take(60).collect();
    let spellings = KEYS.map(|key| (key, key)).into_iter().chain(SYNONYMS);
    let nearest = spellings
        .map(|(spelling, ours)| (strsim::normalized_damerau_levenshtein(&key, spelling), ours))
        .max_by(|a, b| a.0.total_cmp(&b.0));
    match nearest {
        Some((likeness, ours)) if likeness >= 0.5 => {
            bail!("unknown key {shown:?}: did you mean {ours}?")
        }
        _ => bail!("unknown key {shown:?}: the keys are {}", KEYS.join(", ")),
    }
}

fn scalar(node: &Node) -> Result<&str> {
    match node {
        Node::Text(text, _) | Node::Null(text) => Ok(text),
        Node::List(_) => bail!("expected one value, and found a list"),
        Node::Table(_) => {
            bail!("expected text, and found a table: put quotes around text that holds \": \"")
        }
    }
}

/// A scalar in which the blanks around it mean nothing.
fn name(node: &Node) -> Result<&str> {
    let name = scalar(node)?.trim();
    ensure!(!name.is_empty(), "it is empty: give a value, or remove it");
    Ok(name)
}

/// The items of a list, or else the node as the only one.
fn items(node: &Node) -> &[Node] {
    match node {
        Node::List(items) => items,
        _ => std::slice::from_ref(node),
    }
}

fn names(node: &Node) -> Result<Vec<String>> {
    let names = items(node).iter().map(|item| name(item).map(str::to_owned));
    names.collect()
}

fn texts(node: &Node) -> Result<Vec<String>> {
    let text = |(number, item): (usize, &Node)| {
        ensure!(
            !matches!(item, Node::Null(typed) if typed.is_empty()),
            "item {number} is blank: remove it, or write \"\" for an empty prompt"
        );
        scalar(item).map(str::to_owned)
    };
    (1..).zip(rows(node)?).map(text).collect()
}

fn rows(node: &Node) -> Result<&[Node]> {
    let rows = items(node);
    ensure!(!rows.is_empty(), "the list is empty: give one item or more");
    Ok(rows)
}

/// A list of rows, or one row. A row is a list of ids, or a text such as `1,2,3`.
fn token_rows(node: &Node) -> Result<Vec<Vec<u32>>> {
    let row = |node: &Node| match node {
        Node::List(_) => {
            let ids = rows(node)?.iter();
            ids.map(|id| value::token_id(scalar(id)?)).collect()
        }
        _ => value::token_ids(scalar(node)?),
    };
    let is_row = |item: &Node| scalar(item).map_or(true, |text| text.contains([',', ' ']));
    if items(node).iter().any(is_row) {
        items(node).iter().map(row).collect()
    } else {
        Ok(vec![row(node)?])
    }
}

/// A list of words, or a text that is split into words as a shell would split it.
fn command(node: &Node, folder: &Path) -> Result<Command> {
    let words = match node {
        Node::List(_) => texts(node)?,
        _ => {
            let text = name(node)?;
            let is_operator =
                |word: &&str| ["|", "||", "&&", ";", "&", "<", ">", ">>", "2>&1"].contains(word);
            let unquoted = text.split(['"', '\'']).next().unwrap_or(text);
            if let Some(operator) = unquoted.split_whitespace().find(is_operator) {
                bail!(
                    "no shell reads it, so {operator} would be an argument: write [sh, -c, \"…\"]"
                );
            }
            shlex::split(text).context("a quote is not closed")?
        }
    };
    ensure!(!words.is_empty(), "it names no program");
    Ok(Command {
        words: words.into_iter().map(Into::into).collect(),
        folder: Some(if folder.as_os_str().is_empty() {
            ".".into()
        } else {
            folder.into()
        }),
    })
}

fn resolve(path: &str, folder: &Path) -> PathBuf {
    match path.strip_prefix("~/").zip(std::env::home_dir()) {
        Some((rest, home)) => home.join(rest),
        None => folder.join(path),
    }
}

/// A folder or a GGUF as seen from the case file; a hub id or a `seeded:` name as it is.
fn model(name: &str, folder: &Path) -> String {
    let path = resolve(name, folder);
    if name.starts_with(['.', '~']) || path.is_dir() || name.ends_with(".gguf") {
        path.to_string_lossy().into_owned()
    } else {
        name.to_owned()
    }
}
