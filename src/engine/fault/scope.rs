//! The ranks and the passes that a fault is confined to.

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Scope {
    /// By default all.
    pub rank: Option<usize>,
    pub steps: Steps,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Steps {
    All,
    /// Each stack's first pass.
    Prefill,
    Cached,
}

impl Scope {
    pub fn has_rank(self, rank: usize) -> bool {
        self.rank.is_none_or(|only| only == rank)
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.rank.is_none_or(|rank| other.has_rank(rank))
            && self.steps.shared_with(other.steps).is_some()
    }
}

impl Steps {
    pub fn include(self, is_cached: bool) -> bool {
        self == Self::All || is_cached == (self == Self::Cached)
    }

    pub fn shared_with(self, other: Self) -> Option<Self> {
        match (self, other) {
            (Self::All, only) | (only, Self::All) => Some(only),
            _ => (self == other).then_some(self),
        }
    }
}
