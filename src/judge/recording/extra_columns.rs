//! Drops the columns that an engine holds and the model lacks: zeros that pad a shard, and copies of
//! a key/value head for each of its query heads.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use ndarray::Axis as Dimension;

use super::record::Record;
use crate::reference::{Axis, AxisKind, Graph, NodeId, Placement};
use crate::replay::Layout;
use crate::trace::{Piece, Trace};

/// For each rank of a record, which of its heads or columns are the model's.
type Kept = Vec<Vec<usize>>;

#[derive(Default)]
pub struct Dropped {
    pub padded: Vec<String>,
    pub repeated: Vec<String>,
    /// Records that are a little too wide, with no zeros to tell where the padding is.
    pub unclear: Vec<String>,
}

/// `records` has one entry for each node.
pub fn drop_all(
    trace: &Trace,
    graph: &Graph,
    records: &mut [Option<Record>],
    ranks: usize,
) -> Result<Dropped> {
    let split = |id: NodeId| {
        graph
            .section(id)
            .axis
            .filter(|_| graph.nodes[id].placement == Placement::Split)
            .filter(|_| graph.nodes[id].parts.is_empty())
    };
    let split = Vec::from_iter((0..records.len()).filter_map(|id| Some((id, split(id)?))));
    let key = |record: &Record, axis: Axis| (axis.kind, Vec::from_iter(record.widths()));

    // All layers are padded alike, so one that shows its zeros speaks for the others.
    let (mut patterns, mut projected) = (BTreeMap::<_, Kept>::new(), BTreeSet::new());
    let mut examined = BTreeSet::new();
    for is_projection in [true, false] {
        for &(id, axis) in &split {
            let node = &graph.nodes[id];
            let record = records[id]
                .as_ref()
                .filter(|_| node.group == 1 && node.op.is_linear() == is_projection);
            let Some(record) = record else { continue };
            // A padded shard can be just as wide as the whole. Zeros tell, but not a ReLU's.
            let may_be_shards = record.ranks.len() > 1
                && is_gathered(record, axis)
                && (axis.kind == AxisKind::Heads || is_projection)
                && axis.kind != AxisKind::Vocabulary
                && examined.insert((key(record, axis), is_projection));
            if may_be_shards && !patterns.contains_key(&key(record, axis)) {
                let kept = unpadded(trace, record, axis, record.ranks.len())?;
                patterns.extend(kept.map(|kept| (key(record, axis), kept)));
            }
            if excess(record, axis) == 0 {
                continue;
            }
            projected.extend(is_projection.then_some(Vec::from_iter(record.widths())));
            if !patterns.contains_key(&key(record, axis)) {
                let holders = if is_gathered(record, axis) {
                    1
                } else {
                    record.ranks.len()
                };
                patterns.extend(
                    unpadded(trace, record, axis, holders)?.map(|kept| (key(record, axis), kept)),
                );
            }
        }
    }

    let (mut dropped, mut unclear) = (Dropped::default(), BTreeSet::new());
    let mut layouts = BTreeMap::new();
    for ((kind, widths), kept) in patterns
        .iter()
        .filter(|((_, widths), _)| widths.len() == ranks)
    {
        layouts.insert(*kind, (widths.clone(), kept.clone()));
    }
    for &(id, axis) in &split {
        let Some(record) = &mut records[id] else {
            continue;
        };
        let (name, group) = (record.name.clone(), graph.nodes[id].group);
        if group > 1 {
            let held = record.total_width();
            if let Some((widths, kept)) = layouts.get(&axis.kind) {
                drop_padded_key_heads(trace, record, axis, group, widths, kept)?;
            } else if let Some(kept) = padded_copies(trace, record, axis, group, ranks)? {
                keep(record, axis, &kept);
                dropped.repeated.push(name.clone());
                dropped.padded.push(name);
            } else {
                drop_copies(trace, record, axis, group, ranks)?;
                dropped
                    .repeated
                    .extend((held > record.total_width()).then_some(name));
            }
        } else if let Some(kept) = patterns.get(&key(record, axis)) {
            keep(record, axis, kept);
            dropped.padded.push(name);
        } else if axis.kind != AxisKind::Vocabulary
            && (1..=2 * axis.units).contains(&excess(record, axis))
            && record.ranks.len() > 1
            && !projected.contains(&Vec::from_iter(record.widths()))
        {
            records[id] = None;
            dropped.unclear.push(name);
            unclear.insert(axis.kind);
        }
    }
    // Nor is it known then which key/value heads a rank holds.
    for &(id, _) in split
        .iter()
        .filter(|(id, axis)| graph.nodes[*id].group > 1 && unclear.contains(&axis.kind))
    {
        dropped
            .unclear
            .extend(records[id].take().map(|record| record.name));
    }
    Ok(dropped)
}

/// Whether each rank holds all of the model's units, and perhaps more.
fn is_gathered(record: &Record, axis: Axis) -> bool {
    record
        .widths()
        .all(|(_, width)| width >= axis.width() && width % axis.unit_width == 0)
}

/// How many more heads or columns it has than the model.
fn excess(record: &Record, axis: Axis) -> usize {
    if record
        .widths()
        .any(|(_, width)| width % axis.unit_width != 0)
    {
        return 0;
    }
    let widths = record.widths().map(|(_, width)| width);
    let total: usize = widths
        .take(if is_gathered(record, axis) {
            1
        } else {
            usize::MAX
        })
        .sum();
    (total / axis.unit_width).saturating_sub(axis.units)
}

/// For each head or column of a piece, whether it has any value but 0. Padding can also be masked
/// with an infinity, and padded positions can hold NaN.
fn used_units(trace: &Trace, piece: &Piece, axis: Axis) -> Result<Vec<bool>> {
    let values = trace.read(piece)?;
    let units = values.axis_chunks_iter(Dimension(2), axis.unit_width);
    Ok(units
        .map(|unit| unit.iter().any(|x| x.is_finite() && *x != 0.0))
        .collect())
}

/// `None` unless zeros show where the padding is. The first `holders` ranks hold the model's units
/// between them.
fn unpadded(trace: &Trace, record: &Record, axis: Axis, holders: usize) -> Result<Option<Kept>> {
    let used = record.ranks[..holders]
        .iter()
        .map(|(_, pieces)| used_units(trace, &pieces[0], axis));
    let used = used.collect::<Result<Vec<_>>>()?;

    let firsts = |layout: &Layout| {
        Kept::from_iter(
            layout
                .widths()
                .into_iter()
                .map(|width| (0..width / axis.unit_width).collect()),
        )
    };
    let at_the_end = firsts(&Layout::contiguous(
        record.widths().take(holders).map(|(_, width)| width),
        axis.width(),
    ));
    let non_zero = Kept::from_iter(
        used.iter()
            .map(|used| (0..used.len()).filter(|&i| used[i]).collect()),
    );
    let fits = |kept: &Kept| {
        let covers = |((kept, used), non_zero): ((&Vec<usize>, &Vec<bool>), &Vec<usize>)| {
            kept.last().is_none_or(|&last| last < used.len())
                && non_zero.iter().all(|i| kept.binary_search(i).is_ok())
        };
        kept.concat().len() == axis.units && kept.iter().zip(&used).zip(&non_zero).all(covers)
    };
    let in_each_share = Layout::customary(axis, holders).map(|layout| firsts(&layout));
    let found = [at_the_end.clone(), non_zero.clone()]
        .into_iter()
        .chain(in_each_share)
        .find(fits);
    // Padding at the vocabulary's end stays, since a wrong argmax can choose it.
    let found = found.filter(|kept| axis.kind != AxisKind::Vocabulary || *kept != at_the_end);
    let is_even = record
        .widths()
        .all(|(_, width)| holders > 1 || width == record.ranks[0].1[0].shape[2]);
    Ok(found
        .filter(|_| is_even)
        .map(|kept| kept.into_iter().cycle().take(record.ranks.len()).collect()))
}

/// A rank that is left with nothing goes too.
fn keep(record: &mut Record, axis: Axis, kept: &Kept) {
    let d = axis.unit_width;
    for ((_, pieces), units) in record.ranks.iter_mut().zip(kept) {
        for piece in pieces {
            piece.keep_columns(units.iter().flat_map(|unit| unit * d..(unit + 1) * d));
        }
    }
    record.ranks.retain(|(_, pieces)| pieces[0].shape[2] > 0);
}

/// Those of `heads` that are no copy, bit for bit, of an earlier one.
fn distinct(
    trace: &Trace,
    piece: &Piece,
    axis: Axis,
    heads: impl Iterator<Item = usize>,
) -> Result<Vec<usize>> {
    let bits = trace.read(piece)?.mapv(f32::to_bits);
    let values = Vec::from_iter(bits.axis_chunks_iter(Dimension(2), axis.unit_width));
    let mut found: Vec<usize> = Vec::new();
    for head in heads {
        if found.iter().all(|&other| values[other] != values[head]) {
            found.push(head);
        }
    }
    Ok(found)
}

/// Of keys or values that are as wide as a rank's queries.
fn drop_copies(
    trace: &Trace,
    record: &mut Record,
    axis: Axis,
    group: usize,
    ranks: usize,
) -> Result<()> {
    let (d, whole, shares) = (
        axis.unit_width,
        Layout::planned(axis, 1),
        Layout::customary(axis, ranks),
    );
    let mut kept = Kept::new();
    for (rank, pieces) in &record.ranks {
        let width = pieces[0].shape[2];
        let layouts = [(&whole, 0)]
            .into_iter()
            .chain(shares.iter().map(|layout| (layout, *rank)));
        let needed = layouts.filter(|(layout, rank)| layout.columns[*rank].len() == width);
        let needed =
            Vec::from_iter(needed.map(|(layout, rank)| layout.grouped(rank, group, d).len() / d));
        let own = match needed.iter().any(|&heads| heads * d < width) {
            true => distinct(trace, &pieces[0], axis, 0..width / d)?,
            false => (0..width / d).collect(),
        };
        if !needed.contains(&own.len()) {
            return Ok(());
        }
        kept.push(own);
    }
    keep(record, axis, &kept);
    Ok(())
}

/// The distinct heads of keys or values that are repeated for each query head and padded as the
/// queries are, where no recorded query shows that padding. `None` unless their own zeros show it,
/// and each rank is then left with just as many heads as its queries need.
fn padded_copies(
    trace: &Trace,
    record: &Record,
    axis: Axis,
    group: usize,
    ranks: usize,
) -> Result<Option<Kept>> {
    if record.ranks.len() != ranks || is_gathered(record, axis) || excess(record, axis) == 0 {
        return Ok(None);
    }
    let Some(queries) = unpadded(trace, record, axis, ranks)? else {
        return Ok(None);
    };
    let d = axis.unit_width;
    let layout = Layout::contiguous(queries.iter().map(|heads| heads.len() * d), axis.width());
    let mut kept = Kept::new();
    for ((rank, pieces), heads) in record.ranks.iter().zip(queries) {
        let own = distinct(trace, &pieces[0], axis, heads.into_iter())?;
        if own.len() * d != layout.grouped(*rank, group, d).len() {
            return Ok(None);
        }
        kept.push(own);
    }
    Ok(Some(kept))
}

/// Of keys or values whose queries, `widths` wide, are padded: a rank needs just the key/value heads
/// of its `kept` query heads.
fn drop_padded_key_heads(
    trace: &Trace,
    record: &mut Record,
    axis: Axis,
    group: usize,
    widths: &[(usize, usize)],
    kept: &Kept,
) -> Result<()> {
    let d = axis.unit_width;
    let is_gathered = kept.iter().all(|kept| kept.len() == axis.units);
    let layout = Layout::contiguous(kept.iter().map(|kept| kept.len() * d), axis.width());
    let mut own_heads = Kept::new();
    for (rank, pieces) in &record.ranks {
        let (piece, heads) = (&pieces[0], pieces[0].shape[2] / d);
        let needed = layout
            .grouped(if is_gathered { 0 } else { *rank }, group, d)
            .len()
            / d;
        let used = used_units(trace, piece, axis)?;
        let mut own = match piece.shape[2] == widths[*rank].1 {
            true => distinct(trace, piece, axis, kept[*rank].iter().copied())?,
            false => Vec::new(),
        };
        if own.len() != needed || heads == needed {
            own = (0..heads)
                .filter(|&head| heads == needed || used[head])
                .collect();
        }
        // Each rank may hold all key/value heads, whichever it needs.
        if own.len() != axis.units / group {
            own.truncate(needed);
        }
        own_heads.push(own);
    }
    keep(record, axis, &own_heads);
    Ok(())
}
