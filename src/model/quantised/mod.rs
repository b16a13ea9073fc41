//! Quantised weights in safetensors files. In every format, a weight is `(code − zero)·scale`.

mod affine;
mod layers;
mod method;
mod table;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use serde_json::{Map, Value};

use super::decoded::{Decoded, StatedCache, Tensor};
use super::files::weight_files;
use super::stored::Archive;
use super::wanted::Wanted;
use layers::{Files, Layer};
pub use method::Method;

/// Engines stack the weights of each of these into one.
const FUSED: [&[&str]; 4] = [
    &["q_proj", "k_proj", "v_proj"],
    &["gate_proj", "up_proj"],
    &["w1", "w3"],
    &["q_a_proj", "kv_a_proj_with_mqa"],
];

/// The quantised tensors of a folder whose `config.json` has these settings. Their shapes are
/// checked, and their values stay in the files.
pub fn open(folder: &Path, settings: &Map<String, Value>, wanted: &Wanted) -> Result<Decoded> {
    let Some(method) = Method::of(settings)? else {
        return Ok(Decoded::default());
    };
    let archives = weight_files(folder, wanted)?.into_iter();
    let archives = archives.map(|file| Archive::open(&folder.join(file)));
    let mut files = Files::new(&archives.collect::<Result<Vec<_>>>()?);
    let failed = || format!("cannot dequantise the weights in {folder:?}");
    let mut layers = files.layers(&method).with_context(failed)?;
    share_scales(&mut layers);
    let cache = StatedCache {
        format: method.cache,
        scales: cache_scales(&mut files).with_context(failed)?,
    };
    let tensor = |(name, layer): (String, Layer)| {
        let tensor = Tensor {
            shape: layer.shape,
            source: Arc::new(layer.weight),
            is_transposed: layer.is_transposed,
        };
        (name, tensor)
    };
    Ok(Decoded {
        replaced: files.replaced(&layers),
        tensors: layers.into_iter().map(tensor).collect(),
        cache,
    })
}

/// The same for the weights that an engine fuses, and with `all_experts` for every expert's.
fn family(name: &str, all_experts: bool) -> Vec<&str> {
    let mut segments = Vec::from_iter(name.split('.'));
    for i in 1..segments.len() {
        if let Some(parts) = FUSED.iter().find(|parts| parts.contains(&segments[i])) {
            segments[i] = parts[0];
        } else if all_experts && segments[i - 1] == "experts" && segments[i].parse::<u32>().is_ok()
        {
            segments[i] = "";
        }
    }
    segments
}

fn share_scales(layers: &mut BTreeMap<String, Layer>) {
    let (mut inputs, mut weights) = (HashMap::new(), HashMap::new());
    let raise = |largest: &mut HashMap<String, f32>, key: Vec<&str>, scale: f32| {
        let largest = largest.entry(key.join(".")).or_insert(scale);
        *largest = largest.max(scale);
    };
    for (name, layer) in &*layers {
        let about = &layer.weight.about;
        if let Some([scale, _]) = about.input_scales {
            raise(&mut inputs, family(name, true), scale);
        }
        if let Some(scale) = about.tensor_scale.filter(|_| about.format == "fp8") {
            raise(&mut weights, family(name, false), scale);
        }
    }
    for (name, layer) in layers {
        let about = &mut layer.weight.about;
        if let Some([_, shared]) = &mut about.input_scales {
            *shared = inputs[&family(name, true).join(".")];
        }
        let fused = weights.get(&family(name, false).join(".")).copied();
        about.fused_scale = fused.filter(|_| {
            about.format == "fp8" && about.tensor_scale.is_some() && fused > about.tensor_scale
        });
    }
}

fn cache_scales(files: &mut Files) -> Result<BTreeMap<usize, [f32; 3]>> {
    const NAMES: [(&str, &[usize]); 7] = [
        (".q_scale", &[0]),
        (".k_scale", &[1]),
        (".v_scale", &[2]),
        (".kv_scale", &[1, 2]),
        (".q_proj.output_scale", &[0]),
        (".k_proj.output_scale", &[1]),
        (".v_proj.output_scale", &[2]),
    ];
    let mut scales = BTreeMap::new();
    for name in files.names() {
        let roles = NAMES.iter().find(|(suffix, _)| name.ends_with(suffix));
        let block = name.split('.').find_map(|segment| segment.parse().ok());
        if let Some(((_, roles), block)) = roles.zip(block) {
            let (scale, own) = (
                files.scalar(&name)?,
                scales.entry(block).or_insert([1.0; 3]),
            );
            roles.iter().for_each(|&role| own[role] = scale);
        }
    }
    Ok(scales)
}
