//! Attention over a quantised cache.

use ndarray::Zip;

use super::{attention, rotary};
use crate::quantisation::{Exactly, Role};
use crate::reference::Matrix;
use crate::replay::backend::plan::{AttentionPlan, CachePlan};
use crate::replay::jitter::Jitter;
use crate::replay::matrix::replace_rows;
use crate::replay::quantise::Boundaries;

/// Of `q`, `k` and `v` as they were `given`, and as they are once `rotated`.
pub fn attend(
    plan: &AttentionPlan,
    cache: &CachePlan,
    given: [&Matrix; 3],
    rotated: [&Matrix; 3],
    jitter: Jitter,
) -> Matrix {
    let d = given[0].ncols() / plan.heads;
    let [q, k, v] = [0, 1, 2].map(|i| {
        stored(
            plan,
            cache,
            i,
            [given[i], rotated[i]],
            d,
            jitter.at(22 + i as u64),
        )
    });
    let mut result = attention::attend(plan, [&q, &k, &v], jitter);
    if cache.cache.spares_prompt {
        let queries = q.nrows() / plan.visible.nrows();
        let plain = attention::attend(plan, rotated, jitter);
        replace_rows(&mut result, &plain, |row| row % queries < cache.prefill);
    }
    result
}

/// Attention's input of this index, as the kernel gets it.
fn stored(
    plan: &AttentionPlan,
    cache: &CachePlan,
    index: usize,
    [given, rotated]: [&Matrix; 2],
    d: usize,
    jitter: Jitter,
) -> Matrix {
    let (role, scale) = (Role::ALL[index], cache.scales[index]);
    if cache.cache.quantiser(role).is_none() {
        return rotated.clone();
    }
    let rotation = plan.rotation.as_ref().filter(|_| role != Role::Values);
    let known = cache.cache.rotation.filter(|_| cache.is_as_recorded[index]);
    let boundaries = Boundaries {
        jitter,
        is_as_recorded: cache.is_as_recorded[index] && (rotation.is_none() || known.is_some()),
        unknown_digits: cache.unknown_digits,
    };
    let Some((rotation, rounding)) = rotation.zip(known) else {
        return jitter.round_all(cache.cache.apply(role, rotated, d, scale, &boundaries));
    };
    let turned = |error| rotary::as_rounded(rotation, given, d, rounding, cache.dtype, error);
    let middle = turned(0.0);
    let mut result = cache.cache.apply(role, &middle, d, scale, &boundaries);
    if !jitter.is_exact() {
        // Where the error of an angle decides the side of a boundary, the whole step is noise.
        let [low, high] =
            [-1.0, 1.0].map(|error| cache.cache.apply(role, &turned(error), d, scale, &Exactly));
        Zip::from(&mut result)
            .and(&low)
            .and(&high)
            .and(&middle)
            .for_each(|x, low, high, &middle| {
                *x += (high - low).copysign(jitter.phase(middle));
            });
    }
    jitter.round_all(result)
}
