use std::collections::BTreeMap;

use super::*;
use crate::run::fixtures::{Dump, case};

fn values(folder: &std::path::Path) -> anyhow::Result<BTreeMap<(String, usize), Vec<u32>>> {
    let (trace, mut all) = (Trace::open(folder)?, BTreeMap::<_, Vec<u32>>::new());
    for (name, rank) in trace
        .names()
        .into_iter()
        .flat_map(|x| [0, 1, 2].map(|rank| (x, rank)))
    {
        for piece in trace.pieces(rank, name)? {
            let own = all.entry((name.to_owned(), rank)).or_default();
            own.extend(trace.read(&piece)?.iter().map(|x| x.to_bits()));
        }
    }
    Ok(all)
}

#[test]
fn a_compacted_trace_is_smaller_and_holds_the_same_bits() {
    let folder = TempDir::new().unwrap();
    Dump::of(case(
        "small-llama",
        3,
        &["missing-all-reduce@model.layers.1"],
    ))
    .write(folder.path());
    let plain = values(folder.path()).unwrap();
    let [before, after] = compact(folder.path()).unwrap();
    // Shards and partial sums, which are most of it, differ from rank to rank.
    assert!(5 * after < 4 * before, "{after} of {before}");
    assert_eq!(values(folder.path()).unwrap(), plain);
    assert_eq!(compact(folder.path()).unwrap(), [after; 2]);

    fs::remove_dir_all(folder.path().join("rank0")).unwrap();
    let error = format!("{:#}", values(folder.path()).unwrap_err());
    assert!(error.contains("copy the whole trace"), "{error}");
}
