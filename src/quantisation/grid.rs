//! The numbers that a narrow format can hold.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Grid {
    E2m1,
    E4m3,
    E5m2,
    F16,
    Bf16,
    Int4,
    Int5,
    Int8,
}

impl Grid {
    pub fn largest(self) -> f32 {
        match self {
            Self::E2m1 => 6.0,
            Self::E4m3 => 448.0,
            Self::E5m2 => 57_344.0,
            Self::F16 => 65_504.0,
            Self::Bf16 => half::bf16::MAX.to_f32(),
            Self::Int4 => 7.0,
            Self::Int5 => 15.0,
            Self::Int8 => 127.0,
        }
    }

    /// Of a floating-point format: its smallest normal number, and its bits of fraction.
    fn float(self) -> Option<(f32, u32)> {
        match self {
            Self::E2m1 => Some((1.0, 1)),
            Self::E4m3 => Some((1.0 / 64.0, 3)),
            Self::E5m2 => Some((1.0 / 16_384.0, 2)),
            Self::F16 => Some((1.0 / 16_384.0, 10)),
            Self::Bf16 => Some((f32::MIN_POSITIVE, 7)),
            Self::Int4 | Self::Int5 | Self::Int8 => None,
        }
    }

    pub fn is_float(self) -> bool {
        self.float().is_some()
    }

    /// The nearest number, ties to even, or else the next toward zero. It saturates.
    pub fn round(self, x: f32, toward_zero: bool) -> f32 {
        let least = -self.largest() - f32::from(!self.is_float());
        let x = x.clamp(least, self.largest());
        let step = self.float().map_or(1.0, |(normal, bits)| {
            let power_of_two = f32::from_bits(x.to_bits() & 0x7f80_0000);
            power_of_two.max(normal) / (1 << bits) as f32
        });
        match toward_zero {
            true => (x / step).trunc() * step,
            false => (x / step).round_ties_even() * step,
        }
    }

    /// The value of a floating-point code that is `width` bits wide, the first being its sign.
    pub fn decode(self, code: u8, width: u32) -> f32 {
        let (normal, bits) = self.float().unwrap_or((1.0, 0));
        let magnitude = u32::from(code) & ((1 << (width - 1)) - 1);
        let fraction = (magnitude & ((1 << bits) - 1)) as f32 / (1 << bits) as f32;
        let value = match magnitude >> bits {
            0 => fraction * normal,
            exponent => (1.0 + fraction) * normal * 2.0_f32.powi(exponent as i32 - 1),
        };
        match (value > self.largest(), code >> (width - 1) & 1) {
            (true, _) => f32::NAN,
            (false, 0) => value,
            (false, _) => -value,
        }
    }
}
