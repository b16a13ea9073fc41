//! Version 2's shared values: a tensor may be a table that says where each token's are stored.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};

use super::safetensors::{Contents, element};
use super::stored::{Stored, number};

/// The version that a file with tables declares.
pub const VERSION: usize = 2;
/// The header's key that lists a file's tables, each with the type and the width of its values.
pub const KEY: &str = "tables";
/// Begins the name of a pool `[tokens, width]`. Its number, which is the trace's own, follows.
pub const POOL: &str = "pool#";

/// By number. They are known once every file has been read.
pub type Pools = Arc<OnceLock<HashMap<u32, Stored>>>;

/// Takes a file's pools into `found`, and makes each table stand for its values.
pub fn take(file: &mut Contents, found: &mut HashMap<u32, Stored>, pools: &Pools) -> Result<()> {
    let Some(tables) = file.metadata.remove(KEY) else {
        return Ok(());
    };
    let tables: HashMap<String, (String, usize)> =
        serde_json::from_str(tables.as_str().unwrap_or_default())
            .with_context(|| format!("its {KEY} are malformed"))?;
    for pool in file.tensors.extract_if(.., |x| x.name.starts_with(POOL)) {
        let own = number(&pool.name[POOL.len()..]).and_then(|own| u32::try_from(own).ok());
        let own = own.filter(|own| !found.contains_key(own) && *own < u32::MAX);
        found.insert(
            own.with_context(|| format!("{} is misnumbered", pool.name))?,
            pool,
        );
    }
    for table in &mut file.tensors {
        if let Some((dtype, width)) = tables.get(&*table.name) {
            let is_table = table.element == element("U32") && table.shape.pop() == Some(2);
            ensure!(is_table, "{} is no table", table.name);
            table.shape.push(*width);
            (table.element, table.pools) = (element(dtype), Some(Arc::clone(pools)));
        }
    }
    Ok(())
}

/// Shows `take` the bytes of a table's values in order, some tokens at a time.
pub fn read(table: &Stored, pools: &Pools, mut take: impl FnMut(&[u8])) -> Result<()> {
    const MOST_TOKENS: usize = 64;
    let (&width, tokens) = table.shape.split_last().context("it has no axis")?;
    let mut bytes = vec![0; 8 * tokens.iter().product::<usize>()];
    File::open(&table.path)?.read_exact_at(&mut bytes, table.offset)?;
    let numbers = Vec::from_iter(bytes.as_chunks().0.iter().map(|&x| u32::from_le_bytes(x)));
    let size = table.element.bytes(&[width]).unwrap_or(0);
    let follows = |a: &[u32; 2], b: &[u32; 2]| a[0] == b[0] && a[1].checked_add(1) == Some(b[1]);
    for run in numbers.as_chunks().0.chunk_by(follows) {
        let ([number, first], end) = (run[0], run[0][1] as usize + run.len());
        let pool = pools
            .get()
            .and_then(|pools| pools.get(&number))
            .filter(|pool| {
                let fits = matches!(pool.shape[..], [rows, own] if own == width && end <= rows);
                fits && pool.element == table.element
            });
        let pool = pool.with_context(|| {
            format!("it shares values with {POOL}{number}, which no file has: copy the whole trace")
        })?;
        let (file, mut offset) = (
            File::open(&pool.path)?,
            pool.offset + u64::from(first) * size,
        );
        for part in run.chunks(MOST_TOKENS) {
            let mut bytes = vec![0; part.len() * size as usize];
            file.read_exact_at(&mut bytes, offset)?;
            offset += bytes.len() as u64;
            take(&bytes);
        }
    }
    Ok(())
}
