//! Lists the source that the binary carries, for `support::python`.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

/// Each Python package, within the folder that would be on `sys.path`, and llama.cpp's recorder.
const PACKAGES: [(&str, &str); 4] = [
    ("tools/capture", "difftest_capture"),
    ("tools/worker", "difftest_worker"),
    ("tools", "llama.cpp/record"),
    ("tools", "llama.cpp/src"),
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let root = PathBuf::from(env::var("CARGO_MANIFEST_DIR")?);
    let mut entries = String::new();
    for (folder, package) in PACKAGES {
        println!("cargo::rerun-if-changed={folder}/{package}");
        let folder = root.join(folder);
        for file in sources(&folder.join(package))? {
            let name = file.strip_prefix(&folder)?;
            entries += &format!("({name:?}, include_str!({file:?})),\n");
        }
    }
    let list = Path::new(&env::var("OUT_DIR")?).join("python.rs");
    Ok(fs::write(list, format!("&[{entries}]"))?)
}

fn sources(folder: &Path) -> io::Result<Vec<PathBuf>> {
    if folder.is_file() {
        return Ok(vec![folder.to_owned()]);
    }
    let mut found = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        let extension = path.extension().and_then(|extension| extension.to_str());
        if path.is_dir() {
            found.extend(sources(&path)?);
        } else if matches!(extension, Some("py" | "cpp" | "h")) {
            found.push(path);
        }
    }
    found.sort();
    Ok(found)
}
