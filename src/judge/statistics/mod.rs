//! Whether rounding explains a checkpoint. docs/judging.md has the method.

mod assessment;
mod bands;
mod comparator;
mod noise;
mod routing;
mod sampling;
mod score_scale;
mod scores;
mod sums;
mod trial;
mod truncation;
mod view;

pub use assessment::{Assessment, Comparison, Test};
pub use comparator::Comparator;
pub use routing::in_order_of;
pub use sampling::{rows_of, spread};
pub use sums::{relative_gap, relative_size};
pub use trial::CEILING;
pub use view::View;
