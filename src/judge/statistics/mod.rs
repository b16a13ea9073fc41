//! Whether rounding explains a checkpoint. docs/judging.md has the method.

mod bands;
mod comparator;
mod noise;
mod routing;
mod scores;
mod sums;
mod truncation;
mod view;

pub use comparator::{Assessment, CEILING, Comparator, Comparison, Test};
pub use routing::in_order_of;
pub use sums::{relative_gap, relative_size};
pub use view::View;
