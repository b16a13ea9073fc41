//! All that an engine quantises as it runs.

use serde::{Deserialize, Serialize};

use super::cache::Cache;
use super::grid::Grid;
use super::quantiser::{Quantiser, Rule, Span};
use crate::support::dtype::{Dtype, Precision};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Default, Serialize, Deserialize)]
pub struct Scheme {
    pub activations: Option<Activations>,
    pub cache: Option<Cache>,
    pub requantisation: Option<Requantisation>,
    /// The engine quantises more digits than it records, as a kernel that is fused with a norm may.
    pub has_more_digits: bool,
}

impl Scheme {
    /// Without the formats that a run of this precision rounds to anyway.
    pub fn beyond(self, precision: Precision) -> Self {
        Self {
            activations: (self.activations)
                .filter(|x| x.given.is_none_or(|x| x.is_narrower_than(precision))),
            cache: self.cache.and_then(|cache| cache.beyond(precision)),
            ..self
        }
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// What is done to the input of a product with a weight.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default, Serialize, Deserialize)]
pub struct Activations {
    /// In place of what the model's files say of each layer.
    pub given: Option<Quantiser>,
    pub manner: Manner,
}

/// The ways in which correct engines depart from a stated quantiser.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Manner {
    #[default]
    AsStated,
    /// Fused layers, and all experts, take the largest of their static scales.
    SharedScale,
    ByToken,
    ByTensor,
    PowerOfTwo,
    Narrow(Dtype),
}

impl Manner {
    pub fn of(self, mut quantiser: Quantiser) -> Quantiser {
        let is_whole = !matches!(quantiser.span, Span::Group(_));
        match self {
            _ if quantiser.rule != Rule::Largest => {}
            Self::AsStated | Self::SharedScale => {}
            Self::ByToken if is_whole => quantiser.span = Span::Token,
            Self::ByTensor if is_whole => quantiser.span = Span::Tensor,
            Self::ByToken | Self::ByTensor => {}
            Self::PowerOfTwo => quantiser.rule = Rule::PowerOfTwo,
            Self::Narrow(dtype) => quantiser.rule = Rule::Narrow(dtype),
        }
        quantiser
    }
}

/// FP8 weights with a scale each are fused, and quantised again to the largest scale. This says
/// what they are dequantised in on the way, since a rounding there moves every weight of one code.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Requantisation {
    ProductInF16,
    AllInF16,
    InF32,
}

impl Requantisation {
    pub const ALL: [Self; 3] = [Self::ProductInF16, Self::AllInF16, Self::InF32];

    /// A dequantised weight of the scale `own`, once it has the scale `fused`.
    pub fn apply(self, weight: f32, own: f32, fused: f32) -> f32 {
        let (code, f16) = (Grid::E4m3.round(weight / own, false), Dtype::F16);
        let wide = match self {
            Self::ProductInF16 => f16.round(code * own),
            Self::AllInF16 => f16.round(code * f16.round(own)),
            Self::InF32 => code * own,
        };
        Grid::E4m3.round(wide / fused, false) * fused
    }
}
