//! Faults of masks and of the cache, against attention computed from the recorded projections.

use ndarray::{Array1, Array3, s};

use super::{CACHED, record};
use crate::engine::tests::{Recorded, assert_close, prompts, settings, tiny};
use crate::engine::{Padding, Settings};

/// The positions of the padded prompts.
const WIDTH: usize = 7;

/// A key and its value, as the row and position that they come from, or else zeros.
type Source = Option<(usize, usize)>;
/// What the query at a row and position reads, given the positions that it rightly sees.
type Reads = fn(usize, usize, &[usize]) -> Vec<Source>;

fn own(row: usize, keys: impl IntoIterator<Item = usize>) -> Vec<Source> {
    Vec::from_iter(keys.into_iter().map(|key| Some((row, key))))
}

/// Checks the first block of a one-head Mistral with a window of 6, whose first prompt is padded
/// on the right. Its rotation is slowed to nothing.
fn check(fault: &str, reads: Reads) {
    let settings = Settings {
        padding: Some(Padding::Right),
        ..settings(1, &[fault, "rope-frequencies:variant=linear,factor=1e30"])
    };
    let run = Recorded::new(&tiny("-mistral,heads=1,kv_heads=1"), &settings, &prompts()).unwrap();
    let [q, k, v, mut actual] = ["q_proj", "k_proj", "v_proj", "o_proj.input"]
        .map(|name| run.on(0, &format!("model.layers.0.self_attn.{name}")));
    let live = run.trace.inputs.attention_mask.as_ref().unwrap();
    let mut expected = Array3::zeros(q.dim());
    for ((row, at), &is_live) in live.indexed_iter() {
        if is_live == 0 {
            actual.slice_mut(s![row, at, ..]).fill(0.0);
            continue;
        }
        let keys = Vec::from_iter((0..=at).filter(|&key| live[[row, key]] == 1));
        let (mut sum, mut total) = (Array1::zeros(8), 0.0);
        for source in reads(row, at, &keys[keys.len().saturating_sub(6)..]) {
            let [key, value] = [&k, &v].map(|x| match source {
                Some((row, at)) => x.slice(s![row, at, ..]).to_owned(),
                None => Array1::zeros(8),
            });
            let weight = (q.slice(s![row, at, ..]).dot(&key) / 8f32.sqrt()).exp();
            sum += &(value * weight);
            total += weight;
        }
        expected.slice_mut(s![row, at, ..]).assign(&(sum / total));
    }
    assert_close(actual.view(), expected.view(), fault);
}

#[test]
fn a_wrong_mask_shows_the_keys_of_its_formula() {
    check("attention-mask:size=2", |row, _, keys| {
        own(row, keys.iter().copied().rev().take(2))
    });
    check("attention-mask:variant=top-left", |row, at, keys| {
        match at < WIDTH {
            true => own(row, keys.to_vec()),
            false => own(row, [0]),
        }
    });
    check("attention-mask:variant=acausal", |row, at, keys| {
        match at < WIDTH {
            true => own(row, 0..prompts()[row].len()),
            false => own(row, keys.to_vec()),
        }
    });
    // The hole makes a third run in the padded row, and the window does not grow by it.
    check(
        "attention-mask:variant=missing,start=2,count=1",
        |row, at, keys| {
            own(
                row,
                keys.iter().copied().filter(|&key| at < WIDTH || key != 2),
            )
        },
    );
}

#[test]
fn cached_steps_read_the_cache_of_their_formula() {
    check("kv-cache:start=6,count=2", |row, at, keys| {
        let read = |&key: &usize| (at < WIDTH || !(6..8).contains(&key)).then_some((row, key));
        keys.iter().map(read).collect()
    });
    check("kv-cache:variant=row,start=3", |row, at, keys| {
        let read = |&key: &usize| Some((row ^ usize::from(at >= WIDTH && key == 3), key));
        keys.iter().map(read).collect()
    });
    check("kv-cache:variant=shifted", |row, _, keys| {
        let read = |&key: &usize| (key != WIDTH).then_some((row, key - usize::from(key > WIDTH)));
        keys.iter().map(read).collect()
    });
}

#[test]
fn nan_in_the_cache_reaches_the_steps_that_see_it() {
    let result = record(1, &["kv-cache:variant=nan,start=3"]).on(0, &format!("{CACHED}.o.input"));
    assert!((result.indexed_iter()).all(|((_, step, _), x)| x.is_nan() == (step >= 3)));
}

#[test]
fn the_keys_that_are_left_keep_their_position_bias() {
    // At step 2 either fault hides just the first key. Rows are compared if both runs fed them alike.
    let prompts = Vec::from_iter((2..30).map(|id| vec![id, 1]));
    let [missing, window] = ["variant=missing,start=0", "size=2"].map(|keys| {
        let fault = format!("attention-mask:{keys}@decoder.block.0");
        Recorded::new(&tiny(""), &settings(1, &[&fault]), &prompts).unwrap()
    });
    let fed = |run: &Recorded, row: usize| {
        let ids = run.trace.inputs.decoder_input_ids.as_ref().unwrap();
        [ids[[row, 1]], ids[[row, 2]]]
    };
    let is_alike = |&row: &usize| {
        let [first, second] = fed(&missing, row);
        first != second && [first, second] == fed(&window, row)
    };
    let row = (0..prompts.len()).find(is_alike).unwrap();
    let [a, b] = [&missing, &window].map(|run| run.on(0, &format!("{CACHED}.o.input")));
    let step = s![row..=row, 2..3, ..];
    assert_close(a.slice(step), b.slice(step), "step 2");
}
