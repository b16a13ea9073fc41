//! Refuses a run that the disk or the memory cannot hold, before it starts.
//!
//! The sizes are estimates from the model's graph. The trace's is tested; the memory's is rough.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use indicatif::HumanBytes;
use rustix::process::{Resource, getrlimit};

use crate::reference::{Graph, Node, Op, Placement};
use crate::support::dtype::Dtype;
use crate::support::layers::Layers;

/// Copies of a checkpoint, in f32, that the judge holds at once: five replays with their inputs, the
/// f32 pass, the engine's own, and the noise.
const COPIES: u64 = 20;
/// The judge's caches, and all that does not grow with the run.
const OVERHEAD: u64 = 150 << 20;

/// The size of a run.
pub struct Size<'a> {
    pub graph: &'a Graph,
    /// Rows times positions, for each stack.
    pub tokens: Vec<usize>,
    /// The rows of logits that are recorded.
    pub logits: usize,
    pub ranks: usize,
    /// The only blocks that are recorded.
    pub layers: Option<&'a Layers>,
}

impl<'a> Size<'a> {
    /// Of greedy decoding that goes on for all of `new_tokens`.
    pub fn of_run(graph: &'a Graph, prompts: &[Vec<u32>], new_tokens: usize, ranks: usize) -> Self {
        let lengths = || prompts.iter().map(Vec::len);
        let (shortest, longest) = (lengths().min().unwrap_or(0), lengths().max().unwrap_or(0));
        let (positions, logits) = match graph.start_token {
            Some(_) => (vec![longest, new_tokens], new_tokens),
            // With padding on the right, logits begin where the shortest prompt ends.
            None => (
                vec![longest + new_tokens - 1],
                longest - shortest + new_tokens,
            ),
        };
        Self {
            graph,
            tokens: positions.iter().map(|n| n * prompts.len()).collect(),
            logits: logits * prompts.len(),
            ranks,
            layers: None,
        }
    }

    /// The values of a node that differ between ranks, or all of them if none do.
    fn values(&self, node: &Node) -> u64 {
        let is_head = node.section + 1 == self.graph.sections.len();
        let rows = if is_head {
            self.logits
        } else {
            self.tokens[node.sequence]
        };
        let terms = if node.placement == Placement::Partial {
            self.ranks
        } else {
            1
        };
        [rows, node.width, terms]
            .iter()
            .map(|&n| n as u64)
            .product()
    }

    /// A trace of every checkpoint, in which each rank records its own copy of what is whole.
    pub fn trace(&self, dtype: Dtype) -> u64 {
        let recorded = self
            .graph
            .nodes
            .iter()
            .filter(|node| node.op != Op::LogProb)
            .filter(|node| {
                let block = self.graph.sections[node.section].block;
                (self.layers.zip(block)).is_none_or(|(layers, block)| layers.contains(block))
            });
        let copies = |node: &Node| {
            if node.placement == Placement::Whole {
                self.ranks
            } else {
                1
            }
        };
        let values: u64 = recorded
            .map(|node| self.values(node) * copies(node) as u64)
            .sum();
        values * dtype.bytes() as u64
    }

    /// The judge's peak, which is above the engine's on all but small runs. Its cache may hold one
    /// weight while it loads the next.
    pub fn memory(&self) -> u64 {
        let nodes = &self.graph.nodes;
        let weight = |node: &Node| match node.op {
            Op::ColumnLinear { .. } | Op::RowLinear { .. } => {
                node.width as u64 * nodes[node.inputs[0]].width as u64
            }
            _ => 0,
        };
        let largest = |size: &dyn Fn(&Node) -> u64| nodes.iter().map(size).max().unwrap_or(0);
        OVERHEAD + 4 * (largest(&weight) * 3 / 2 + COPIES * largest(&|node| self.values(node)))
    }
}

/// For a run of difftest's engine that writes its trace into `folder`.
pub fn for_run(size: &Size, dtype: Dtype, folder: &Path) -> Result<()> {
    fits_disk(size.trace(dtype), free_disk(folder), folder)?;
    fits_memory(size.memory(), free_memory())
}

pub fn for_judging(size: &Size) -> Result<()> {
    fits_memory(size.memory(), free_memory())
}

fn fits_disk(needed: u64, free: Option<u64>, folder: &Path) -> Result<()> {
    ensure!(
        free.is_none_or(|free| needed <= free),
        "the trace may take {}, and {} has {} free: use fewer or shorter prompts, fewer ranks or a \
         lower --max-new-tokens, or choose another place with --save-trace or TMPDIR",
        HumanBytes(needed),
        folder.display(),
        HumanBytes(free.unwrap_or(0))
    );
    Ok(())
}

fn fits_memory(needed: u64, free: Option<u64>) -> Result<()> {
    ensure!(
        free.is_none_or(|free| needed <= free),
        "judging this run takes about {} of memory, and {} is available: use fewer or shorter \
         prompts, or fewer new tokens, or raise any `ulimit -v` or `-d`",
        HumanBytes(needed),
        HumanBytes(free.unwrap_or(0))
    );
    Ok(())
}

/// `folder` need not exist yet. A file system that states no size is not held to one.
fn free_disk(folder: &Path) -> Option<u64> {
    let folder = std::path::absolute(folder).ok()?;
    let disk = (folder.ancestors()).find_map(|path| rustix::fs::statvfs(path).ok())?;
    (disk.f_blocks > 0).then(|| disk.f_bavail.saturating_mul(disk.f_frsize))
}

/// What Linux can give this process, swap included, within the limits of its control group and
/// its own.
fn free_memory() -> Option<u64> {
    let read = |path: &Path| fs::read_to_string(path).ok();
    let machine = available(&read(Path::new("/proc/meminfo"))?)?;
    let groups = read(Path::new("/proc/self/cgroup")).unwrap_or_default();
    let own = groups.lines().find_map(|line| line.strip_prefix("0::/"));
    let root = Path::new("/sys/fs/cgroup");
    let files = (Path::new(own.unwrap_or_default()).ancestors())
        .map(|group| root.join(group).join("memory.max"))
        .chain([root.join("memory/memory.limit_in_bytes")]);
    let limits = files.filter_map(|file| read(&file)?.trim().parse().ok());
    // Not `VmSize`: it counts address space that the allocator has reserved and can still use.
    let status = read(Path::new("/proc/self/status")).unwrap_or_default();
    let used = ["VmRSS:", "VmExe:", "VmLib:"].map(|key| bytes(&status, key).unwrap_or(0));
    let own = [Resource::As, Resource::Data].map(|resource| getrlimit(resource).current);
    let own = (own.into_iter().flatten()).map(|limit| limit.saturating_sub(used.iter().sum()));
    limits.chain(own).chain([machine]).min()
}

fn available(meminfo: &str) -> Option<u64> {
    Some(bytes(meminfo, "MemAvailable:")? + bytes(meminfo, "SwapFree:").unwrap_or(0))
}

/// A figure from a table of /proc.
fn bytes(table: &str, key: &str) -> Option<u64> {
    let value = table.lines().find_map(|line| line.strip_prefix(key))?;
    Some(value.trim().strip_suffix(" kB")?.parse::<u64>().ok()? << 10)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_gives_both_figures() {
        let folder = Path::new("traces");
        let error = fits_disk(3 << 30, Some(1 << 30), folder).unwrap_err();
        assert!(
            error
                .to_string()
                .contains("3.00 GiB, and traces has 1.00 GiB")
        );
        let error = fits_memory(3 << 30, Some(1 << 30)).unwrap_err();
        assert!(
            error
                .to_string()
                .contains("3.00 GiB of memory, and 1.00 GiB")
        );
        assert!(fits_disk(3 << 30, None, folder).is_ok());
        assert!(fits_memory(1 << 30, Some(1 << 30)).is_ok());
    }

    #[test]
    fn swap_counts_as_memory() {
        let meminfo = "MemFree: 1 kB\nMemAvailable:   30 kB\nSwapFree:  2 kB\n";
        assert_eq!(available(meminfo), Some(32 << 10));
        assert_eq!(available("MemFree: 1 kB\n"), None);
    }
}
