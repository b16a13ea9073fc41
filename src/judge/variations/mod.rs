//! Correct ways of computing the model that a trace's shapes do not show, and its values do.

pub mod bias;
pub mod formats;
pub mod other_form;
pub mod quantisation;
pub mod reorder;
pub mod residual_apart;
pub mod spared_rows;
pub mod undeclared;
pub mod uneven_split;
