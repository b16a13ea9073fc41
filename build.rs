//! Lists the Python source that the binary carries, for `support::python`.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

/// Each package, within the folder that would be on `sys.path`.
const PACKAGES: [(&str, &str); 2] = [
    ("tools/capture", "difftest_capture"),
    ("tools/worker", "difftest_worker"),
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
    let mut found = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            found.extend(sources(&path)?);
        } else if path.extension().is_some_and(|extension| extension == "py") {
            found.push(path);
        }
    }
    found.sort();
    Ok(found)
}
