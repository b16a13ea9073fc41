//! Settings that correct engines take in more than one way.

use super::architecture::{Attention, Core, STORED_HEAD, Window};
use super::config::{Config, Reading};
use super::rope::Scaling;
use super::weights::Weights;

impl Reading {
    pub const ALL: [Self; 6] = [
        Self::LongFactors,
        Self::WindowInCache,
        Self::Window,
        Self::WindowCountsPadding,
        Self::StoredHead,
        Self::OwnPositions,
    ];

    /// The config that an engine which reads the files this way computes, if that is another one.
    pub fn of(self, config: &Config, weights: &Weights) -> Option<Config> {
        let mut read = config.clone();
        let sublayers = read
            .stacks
            .iter_mut()
            .flat_map(|stack| &mut stack.sublayers);
        for sublayer in sublayers {
            if let Core::Attention(attention) = &mut sublayer.core {
                self.change(attention, config.unread_window);
            }
        }
        if self == Self::StoredHead && weights.shape(STORED_HEAD).is_ok() {
            read.head.weight = STORED_HEAD;
        }
        // The native families' positions are relative, so that an offset changes nothing.
        let differs =
            read != *config || (self == Self::OwnPositions && config.transformers.is_some());
        read.readings.push(self);
        differs.then_some(read)
    }

    fn change(self, attention: &mut Attention, window: Option<usize>) {
        match (self, attention.rope.as_mut().map(|rope| &mut rope.scaling)) {
            (Self::LongFactors, Some(Scaling::LongRope { original, .. })) => *original = 0,
            (Self::WindowInCache | Self::Window, _) => {
                let in_prefill = self == Self::Window;
                let window = window.map(|size| Window {
                    size,
                    in_prefill,
                    counts_padding: false,
                });
                attention.window = window.or(attention.window);
            }
            (Self::WindowCountsPadding, _) => {
                attention
                    .window
                    .iter_mut()
                    .for_each(|window| window.counts_padding = true);
            }
            _ => {}
        }
    }

    pub fn note(self) -> &'static str {
        match self {
            Self::LongFactors => {
                "The engine rotates with long_factor from the first position, as those that choose by their longest context do. transformers uses short_factor here."
            }
            Self::WindowInCache => {
                "The engine's cache obeys sliding_window and its prompt does not, as in transformers. This family's layers do not read that setting."
            }
            Self::Window => {
                "The engine obeys sliding_window, which this family's layers in transformers do not read."
            }
            Self::WindowCountsPadding => {
                "The engine's sliding window counts the padding between a row's tokens, as transformers' masks do. Padding on the left avoids that."
            }
            Self::OwnPositions => {
                "The engine's positions are those of a forward pass of transformers without position_ids, which may count the padding before a row's tokens. generate gives it others."
            }
            Self::StoredHead => {
                "The config ties the head to the embedding, and the engine uses the files' own lm_head.weight, as transformers 5 does."
            }
        }
    }
}
