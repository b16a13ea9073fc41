//! Rotary positions, as `config.json` states them. The reference and the engine each work out the
//! frequencies for themselves.

use anyhow::{Context, Result, bail, ensure};

use super::settings::Settings;

const ORIGINAL: &str = "original_max_position_embeddings";
const LONGEST: &str = "max_position_embeddings";
const PART: &str = "partial_rotary_factor";

/// Of a head's first `channels`, i and `i + channels / 2` turn by `theta^(-2i / channels)` a
/// position, before any scaling. The rest of the head stays as it is.
#[derive(Debug, Clone, PartialEq)]
pub struct Rope {
    pub theta: f64,
    pub channels: usize,
    pub scaling: Scaling,
    /// The factor of every cosine and sine.
    pub magnitude: f64,
}

/// By how much YaRN makes cosines and sines larger.
pub fn yarn_growth(factor: f64, weight: f64) -> f64 {
    1.0 + 0.1 * weight * factor.max(1.0).ln()
}

/// How a model that was first trained on `original` positions is stretched to more.
#[derive(Debug, Clone, PartialEq)]
pub enum Scaling {
    None,
    /// Every pair is slowed by `factor`.
    Linear {
        factor: f64,
    },
    /// Pairs that make under `low` turns in `original` positions are slowed by `factor`, those that
    /// make over `high` are left alone, and those between are blended by their turns.
    Llama3 {
        factor: f64,
        low: f64,
        high: f64,
        original: usize,
    },
    /// As `Llama3`, but blended by the pair's index. With `truncate`, the blend begins and ends at
    /// whole indices.
    Yarn {
        factor: f64,
        low: f64,
        high: f64,
        original: usize,
        truncate: bool,
    },
    /// Each pair is slowed by its own factor: the `long` ones in a pass that holds a position of
    /// `original` or more, and the `short` ones before that.
    LongRope {
        short: Vec<f64>,
        long: Vec<f64>,
        original: usize,
    },
}

impl Scaling {
    /// The one factor of a scaling that has one.
    pub fn factor_mut(&mut self) -> Option<&mut f64> {
        match self {
            Self::Linear { factor } | Self::Llama3 { factor, .. } | Self::Yarn { factor, .. } => {
                Some(factor)
            }
            Self::None | Self::LongRope { .. } => None,
        }
    }
}

/// What a family makes of the rotary settings.
#[derive(Clone, Copy)]
pub struct Reader<'a> {
    pub settings: &'a Settings,
    pub head_width: usize,
    /// Phi-3's layers alone turn part of a head. It also has older names for `longrope`.
    pub is_phi3: bool,
}

impl Reader<'_> {
    /// One rotation for all layers. transformers 4 writes `rope_theta` and `rope_scaling`, and 5
    /// puts both in `rope_parameters`.
    pub fn for_all_layers(self) -> Result<Rope> {
        let empty = Settings::new(Default::default());
        for name in ["rope_scaling", "rope_parameters"] {
            if let Some(table) = self.settings.table(name)? {
                // The table is not blamed for a head that is wrong without it.
                let blame = |error: anyhow::Error| {
                    (self.channels(&empty).err()).unwrap_or(error.context(format!("in {name}")))
                };
                return self.read(&table, "rope_theta").map_err(blame);
            }
        }
        self.read(&empty, "rope_theta")
    }

    /// From one table. The setting `theta` stands in for a `rope_theta` that it lacks.
    pub fn read(self, table: &Settings, theta: &str) -> Result<Rope> {
        if let Some((layers, _)) = table.entries().find(|(_, value)| value.is_object()) {
            bail!(
                "{layers:?} has settings of its own: this family has one rotation for all layers"
            );
        }
        let theta = match factor(table, "rope_theta")? {
            Some(theta) => theta,
            None => factor(self.settings, theta)?.unwrap_or(1e4),
        };
        let channels = self.channels(table)?;
        let kind = table.text("rope_type")?.or(table.text("type")?);
        let (scaling, magnitude) = match kind.as_deref().unwrap_or("default") {
            "default" => (Scaling::None, 1.0),
            "linear" => {
                let factor = required(factor(table, "factor")?, "factor")?;
                (Scaling::Linear { factor }, 1.0)
            }
            "llama3" => (self.llama3(table)?, 1.0),
            "su" | "yarn" if self.is_phi3 => self.longrope(table, channels)?,
            "longrope" => self.longrope(table, channels)?,
            "yarn" => self.yarn(table, theta)?,
            other => bail!(
                "rope_type is {other:?}: only \"default\", \"linear\", \"llama3\", \"yarn\" and \
                 \"longrope\" are supported"
            ),
        };
        Ok(Rope {
            theta,
            channels,
            scaling,
            magnitude,
        })
    }

    fn channels(self, table: &Settings) -> Result<usize> {
        let (width, part) = (self.head_width, table.positive(PART)?);
        let part = part.or(self.settings.positive(PART)?).unwrap_or(1.0);
        ensure!(
            part == 1.0 || self.is_phi3,
            "{PART} is {part}: engines disagree on what that means outside Phi-3"
        );
        ensure!(
            width.is_multiple_of(2) || part < 1.0,
            "head_dim is {width}: it must be even, since channels are rotated in pairs"
        );
        let channels = (width as f64 * part) as usize;
        ensure!(
            (2..=width).contains(&channels) && channels.is_multiple_of(2),
            "{PART} is {part}: it must leave an even number of a head's {width} channels"
        );
        Ok(channels)
    }

    /// The positions of the first training, from the first place that has them, as in transformers.
    fn original(self, table: &Settings, least: usize) -> Result<usize> {
        let places = [(self.settings, ORIGINAL), (table, ORIGINAL)].into_iter();
        let mut stated = places.filter(|(place, name)| place.value(name).is_some());
        let (place, name) = stated.next().unwrap_or((self.settings, LONGEST));
        place.within(name, 0, [least, u32::MAX as usize])
    }

    /// How many times longer the last training was than the first.
    fn stretch(self, original: usize) -> Result<f64> {
        let longest = self.settings.within(LONGEST, 0, [1, u32::MAX as usize])?;
        Ok(longest as f64 / original as f64)
    }

    fn llama3(self, table: &Settings) -> Result<Scaling> {
        let names = ["low_freq_factor", "high_freq_factor"];
        let [low, high] = names.map(|name| required(table.number(name)?, name));
        let (low, high) = (low?, high?);
        check_turns(names, low, high)?;
        Ok(Scaling::Llama3 {
            factor: required(factor(table, "factor")?, "factor")?,
            low,
            high,
            original: self.original(table, 1)?,
        })
    }

    fn yarn(self, table: &Settings, theta: f64) -> Result<(Scaling, f64)> {
        ensure!(theta > 1.0, "rope_theta is 1: \"yarn\" needs more");
        let original = self.original(table, 1)?;
        let factor = factor(table, "factor")?.map_or_else(|| self.stretch(original), Ok)?;
        let low = table.positive("beta_slow")?.unwrap_or(1.0);
        let high = table.positive("beta_fast")?.unwrap_or(32.0);
        check_turns(["beta_slow", "beta_fast"], low, high)?;
        let grown = |weight: f64| yarn_growth(factor, weight);
        let weights: [Option<f64>; 2] = [table.number("mscale")?, table.number("mscale_all_dim")?];
        let magnitude = match weights {
            [Some(own), Some(all)] if own > 0.0 && all > 0.0 => grown(own) / grown(all),
            _ => grown(1.0),
        };
        let scaling = Scaling::Yarn {
            factor,
            low,
            high,
            original,
            truncate: table.flag("truncate")?.unwrap_or(true),
        };
        Ok((
            scaling,
            table.positive("attention_factor")?.unwrap_or(magnitude),
        ))
    }

    fn longrope(self, table: &Settings, channels: usize) -> Result<(Scaling, f64)> {
        let list = |setting: &str| {
            let factors: Vec<f64> = required(table.get(setting, "a list of numbers")?, setting)?;
            let is_usable = |&factor: &f64| factor > 0.0 && (factor as f32).is_normal();
            ensure!(
                factors.len() == channels / 2 && factors.iter().all(is_usable),
                "{setting} must hold {} numbers above 0, one for each pair of channels",
                channels / 2
            );
            Ok(factors)
        };
        // The magnitude divides by its logarithm.
        let original = self.original(table, 2)?;
        let factor = (table.positive("factor")?).map_or_else(|| self.stretch(original), Ok)?;
        let magnitude = (1.0 + factor.max(1.0).ln() / (original as f64).ln()).sqrt();
        let scaling = Scaling::LongRope {
            short: list("short_factor")?,
            long: list("long_factor")?,
            original,
        };
        Ok((
            scaling,
            table.positive("attention_factor")?.unwrap_or(magnitude),
        ))
    }
}

fn required<T>(value: Option<T>, setting: &str) -> Result<T> {
    value.with_context(|| format!("{setting} is missing: this rope_type needs it"))
}

fn factor(table: &Settings, setting: &str) -> Result<Option<f64>> {
    let value: Option<f64> = table.number(setting)?;
    ensure!(
        value.is_none_or(|value| (1.0..=f32::MAX.into()).contains(&value)),
        "{setting} is {:?}: it must be at least 1, and within the range of f32",
        value.unwrap_or_default()
    );
    Ok(value)
}

/// Of the numbers of turns between which pairs are blended.
fn check_turns(names: [&str; 2], low: f64, high: f64) -> Result<()> {
    ensure!(
        0.0 < low && low < high,
        "{} is {low} and {} is {high}: the first must be above 0, and below the second",
        names[0],
        names[1]
    );
    Ok(())
}
