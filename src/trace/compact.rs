//! Rewrites a trace so that each distinct token's values are stored once.
//!
//! That covers what ranks hold alike, padding, and a prefix that several requests share, and loses
//! nothing. Each file is replaced whole, and refers only to those before it, so the trace can be
//! read at any point in between.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use sha2::{Digest, Sha256};

use super::Trace;
use super::pools::{self, POOL};
use super::writer::UNFINISHED;

/// A tensor of fewer bytes a token is left as it is.
const LEAST_BYTES: usize = 64;

/// For each token that is stored: its pool, and its row there.
type Places = HashMap<[u8; 32], [u32; 2]>;

/// Gives the bytes of its safetensors files before and after.
pub fn compact(folder: &Path) -> Result<[u64; 2]> {
    let trace = Trace::open(folder)?;
    ensure!(!trace.is_empty(), "it holds no trace");
    ensure!(!trace.is_torn(), "one of its files is torn");
    let (mut places, mut sizes) = (Places::new(), [0; 2]);
    let mut pools = trace.pools;
    for path in trace
        .files
        .iter()
        .filter(|x| x.extension().is_some_and(|x| x != "npy"))
    {
        let failed = || format!("cannot rewrite {}", path.display());
        let bytes = fs::read(path).with_context(failed)?;
        let smaller = rewritten(&bytes, &mut places, &mut pools).with_context(failed)?;
        sizes[0] += bytes.len() as u64;
        sizes[1] += smaller.as_ref().unwrap_or(&bytes).len() as u64;
        if let Some(smaller) = smaller {
            let draft = path.with_file_name(UNFINISHED);
            let written = fs::write(&draft, smaller).and_then(|()| fs::rename(&draft, path));
            // Give a full disk its space back.
            written
                .inspect_err(|_| drop(fs::remove_file(&draft)))
                .with_context(failed)?;
        }
    }
    Ok(sizes)
}

/// `None` for a file with nothing to share, or that has been rewritten before.
fn rewritten(bytes: &[u8], places: &mut Places, pools: &mut u32) -> Result<Option<Vec<u8>>> {
    let mut header = (SafeTensors::read_metadata(bytes)?.1.metadata().clone()).unwrap_or_default();
    if header.contains_key(pools::KEY) {
        return Ok(None);
    }
    let file = SafeTensors::deserialize(bytes)?;
    let mut tensors = BTreeMap::<String, (Dtype, Vec<usize>, Vec<u8>)>::new();
    let mut shared = BTreeMap::new();
    for (name, tensor) in BTreeMap::from_iter(file.iter()) {
        let (dtype, shape, data) = (tensor.dtype(), tensor.shape(), tensor.data());
        let is_float = matches!(dtype, Dtype::BF16 | Dtype::F16 | Dtype::F32 | Dtype::F64);
        let width = shape.last().copied().unwrap_or(0);
        let size = width * dtype.bitsize() / 8;
        if !is_float || shape.len() < 2 || size < LEAST_BYTES || data.is_empty() {
            tensors.insert(name.to_owned(), (dtype, shape.to_vec(), data.to_vec()));
            continue;
        }
        let (mut table, mut pool) = (Vec::new(), Vec::new());
        for token in data.chunks(size) {
            let hash = Sha256::new_with_prefix(dtype.to_string()).chain_update(token);
            let place = places.entry(hash.finalize().into()).or_insert_with(|| {
                pool.extend_from_slice(token);
                [*pools, (pool.len() / size - 1) as u32]
            });
            table.extend(place.iter().flat_map(|number| number.to_le_bytes()));
        }
        if !pool.is_empty() {
            let shape = vec![pool.len() / size, width];
            tensors.insert(format!("{POOL}{pools}"), (dtype, shape, pool));
            *pools += 1;
        }
        shared.insert(name, (dtype.to_string(), width));
        let shape = [&shape[..shape.len() - 1], &[2]].concat();
        tensors.insert(name.to_owned(), (Dtype::U32, shape, table));
    }
    if shared.is_empty() {
        return Ok(None);
    }
    header.insert(pools::KEY.to_owned(), serde_json::to_string(&shared)?);
    header.insert("difftest_trace".to_owned(), pools::VERSION.to_string());
    let mut views = Vec::new();
    for (name, (dtype, shape, data)) in &tensors {
        views.push((name, TensorView::new(*dtype, shape.clone(), data)?));
    }
    Ok(Some(safetensors::serialize(views, Some(header))?))
}
