//! The `quantization_config` of `config.json`.

use anyhow::{Context, Result, bail, ensure};
use regex::Regex;
use serde_json::{Map, Value, json};

use crate::model::settings::Settings;
use crate::quantisation::{Grid, Quantiser, Span};

/// As the size of a block: all of that axis.
pub const WHOLE: usize = usize::MAX;
const BY_TENSOR_OR_CHANNEL: [[usize; 2]; 2] = [[WHOLE, WHOLE], [1, WHOLE]];

pub struct Method {
    pub(super) storage: Storage,
    pub(super) cache: Option<Quantiser>,
}

pub(super) enum Storage {
    /// A `weight` or a `weight_packed`, with a `weight_scale`.
    Scaled(Vec<Group>),
    /// AWQ's and GPTQ's `qweight`, `qzeros` and `scales`.
    Columns(Columns),
    /// gpt-oss's `_blocks` and `_scales`.
    Blocks,
}

/// Layers that are quantised alike.
#[derive(Default)]
pub(super) struct Group {
    /// With none, it is for every layer that no other group names.
    pub targets: Vec<Regex>,
    /// Of packed integers.
    pub bits: Option<usize>,
    /// The `[rows, columns]` that may share a scale.
    pub blocks: Vec<[usize; 2]>,
    pub has_zeros: bool,
    /// Bytes that are typed as integers hold two e2m1 numbers each.
    pub is_float: bool,
    pub input: Option<Quantiser>,
}

pub(super) struct Columns {
    pub is_awq: bool,
    /// The bits and the group's size, unless layers have their own.
    pub sizes: Option<[usize; 2]>,
    /// What the stored zero points lack.
    pub zero_offset: i32,
}

impl Method {
    /// `None` for a model that is not quantised.
    pub fn of(settings: &Map<String, Value>) -> Result<Option<Self>> {
        let settings = Settings::new(settings.clone());
        ensure!(
            settings.value("quantization").is_none(),
            "quantization is set, as MLX does, whose format is not read: use the model's f32, bf16 \
             or f16 weights"
        );
        let text = settings
            .value("text_config")
            .and_then(|text| text.get("quantization_config"));
        let Some(stated) =
            (settings.value("quantization_config")).or(text.filter(|x| !x.is_null()))
        else {
            return Ok(None);
        };
        let table = stated.as_object().cloned().unwrap_or_default();
        read(&Settings::new(table))
            .map(Some)
            .context("in quantization_config")
    }
}

fn read(config: &Settings) -> Result<Method> {
    let name = config
        .text("quant_method")?
        .unwrap_or_default()
        .to_lowercase();
    let storage = match &*name {
        "fp8" | "fbgemm_fp8" => Storage::Scaled(vec![fp8(config)?]),
        "compressed-tensors" | "compressed_tensors" => Storage::Scaled(compressed_tensors(config)?),
        "modelopt" => Storage::Scaled(vec![modelopt(config)?]),
        "awq" | "gptq" => Storage::Columns(columns(config, name == "awq")?),
        "mxfp4" => Storage::Blocks,
        _ => bail!(
            "quant_method is {name:?}: only fp8, fbgemm_fp8, compressed-tensors, modelopt, awq, \
             gptq and mxfp4 are read. Use a checkpoint in one of those, or one that is not quantised"
        ),
    };
    let cache = config.value("kv_cache_scheme");
    let is_fp8 = cache.is_some_and(|cache| cache["type"] == "float" && cache["num_bits"] == 8);
    Ok(Method {
        storage,
        cache: is_fp8.then_some(Quantiser::plain(Grid::E4m3, Span::Static)),
    })
}

fn block(config: &Settings, setting: &str) -> Result<Option<[usize; 2]>> {
    let block: Option<[usize; 2]> = config.get(setting, "two whole numbers")?;
    ensure!(
        block.is_none_or(|block| !block.contains(&0)),
        "{setting} holds a 0"
    );
    Ok(block)
}

fn fp8(config: &Settings) -> Result<Group> {
    let block = block(config, "weight_block_size")?;
    let span = match (config.text("activation_scheme")?.as_deref(), block) {
        (Some("static"), _) => Span::Static,
        (_, Some([_, width])) => Span::Group(width),
        _ => Span::Token,
    };
    Ok(Group {
        blocks: block.map_or(BY_TENSOR_OR_CHANNEL.into(), |block| vec![block]),
        is_float: true,
        input: Some(Quantiser::plain(Grid::E4m3, span)),
        ..Group::default()
    })
}

fn modelopt(config: &Settings) -> Result<Group> {
    let fp8 = |span| Some(Quantiser::plain(Grid::E4m3, span));
    let (blocks, input) = match &*config.text("quant_algo")?.unwrap_or_default() {
        "FP8" => (BY_TENSOR_OR_CHANNEL.into(), fp8(Span::Static)),
        "FP8_PER_CHANNEL_PER_TOKEN" => (BY_TENSOR_OR_CHANNEL.into(), fp8(Span::Token)),
        "NVFP4" => (vec![[1, 16]], Some(Quantiser::NVFP4)),
        "W4A16_NVFP4" => (vec![[1, 16]], None),
        other => bail!(
            "quant_algo is {other:?}: only FP8, FP8_PER_CHANNEL_PER_TOKEN, NVFP4 and W4A16_NVFP4 are read"
        ),
    };
    Ok(Group {
        blocks,
        is_float: true,
        input,
        ..Group::default()
    })
}

fn columns(config: &Settings, is_awq: bool) -> Result<Columns> {
    let text = |names: [&str; 2]| -> Result<_> {
        Ok((config.text(names[0])?.or(config.text(names[1])?)).map(|text| text.to_lowercase()))
    };
    let format = match is_awq {
        true => text(["version", "format"])?,
        false => text(["checkpoint_format", "format"])?,
    };
    let zero_offset = match (is_awq, format.as_deref()) {
        (true, None | Some("gemm")) | (false, Some("gptq_v2")) => 0,
        (false, None | Some("gptq")) => 1,
        (_, Some(other)) => {
            bail!("the format is {other:?}: only AWQ's gemm, gptq and gptq_v2 are read")
        }
    };
    let bits = config
        .whole("bits")?
        .or(config.whole("w_bit")?)
        .unwrap_or(4);
    let group: Option<i64> = config
        .number("group_size")?
        .or(config.number("q_group_size")?);
    let group = usize::try_from(group.unwrap_or(128))
        .ok()
        .filter(|&group| group > 0);
    Ok(Columns {
        is_awq,
        sizes: (config.table("dynamic")?.is_none()).then_some([bits, group.unwrap_or(WHOLE)]),
        zero_offset,
    })
}

fn compressed_tensors(config: &Settings) -> Result<Vec<Group>> {
    let is_set = |value: &Value| *value != json!({});
    ensure!(
        !config.value("transform_config").is_some_and(is_set),
        "transform_config is set: rotations of the weights and activations are not replayed"
    );
    let sparse = config
        .value("sparsity_config")
        .and_then(|sparse| sparse["format"].as_str());
    ensure!(
        sparse.is_none_or(|format| format == "dense"),
        "sparsity_config has the format {sparse:?}: only dense weights are read"
    );
    let Some(groups) = config.table("config_groups")? else {
        return Ok(Vec::new());
    };
    let of_name = |(name, _): (&String, &Value)| {
        let found = groups.table(name)?.context("it is empty");
        found
            .and_then(|table| group(&table))
            .with_context(|| format!("in {name:?}"))
    };
    groups.entries().map(of_name).collect()
}

fn group(config: &Settings) -> Result<Group> {
    ensure!(
        config.value("output_activations").is_none(),
        "output_activations is set: only the inputs of products are quantised in replay"
    );
    let weights = config.table("weights")?.context("it has no weights")?;
    let shared = match span(&weights)? {
        (strategy, _) if strategy == "tensor" => [WHOLE, WHOLE],
        (strategy, _) if strategy == "channel" => [1, WHOLE],
        (strategy, Some(size)) if strategy.ends_with("group") => [1, size],
        (strategy, _) => block(&weights, "block_structure")?
            .filter(|_| strategy == "block")
            .with_context(|| format!("the strategy {strategy:?} is unknown, or lacks its size"))?,
    };
    // A target that is neither a pattern nor a path is a class, such as `Linear`.
    let target = |target: &String| match target.strip_prefix("re:") {
        Some(pattern) => Some(Regex::new(&format!("^(?:{pattern})"))),
        None => (!target.starts_with(char::is_uppercase))
            .then(|| Regex::new(&format!("^{}$", regex::escape(target)))),
    };
    let targets: Vec<String> = config
        .get("targets", "a list of strings")?
        .unwrap_or_default();
    let patterns: Option<Result<_, _>> = targets.iter().map(target).collect();
    Ok(Group {
        targets: patterns
            .transpose()
            .context("in targets")?
            .unwrap_or_default(),
        bits: weights.whole("num_bits")?,
        blocks: vec![shared],
        has_zeros: weights.flag("symmetric")? == Some(false),
        is_float: weights.text("type")?.as_deref() == Some("float"),
        input: config
            .table("input_activations")?
            .map_or(Ok(None), |x| input(&x))?,
    })
}

/// The strategy, and the size of a group.
fn span(config: &Settings) -> Result<(String, Option<usize>)> {
    let size: Option<i64> = config.number("group_size")?;
    let size = size.and_then(|size| usize::try_from(size).ok().filter(|&size| size > 0));
    Ok((config.text("strategy")?.unwrap_or_default(), size))
}

/// `None` for one that replay does not have. If the engine applies that, every product is off, and
/// the run is inconclusive.
fn input(config: &Settings) -> Result<Option<Quantiser>> {
    let (strategy, size) = span(config)?;
    let grid = match (config.text("type")?.as_deref(), config.whole("num_bits")?) {
        _ if config.flag("symmetric")? == Some(false) => return Ok(None),
        (Some("float"), Some(4)) if size == Some(16) => return Ok(Some(Quantiser::NVFP4)),
        (Some("float"), Some(8)) => Grid::E4m3,
        (Some("int"), Some(8)) => Grid::Int8,
        _ => return Ok(None),
    };
    let span = match (&*strategy, size) {
        _ if config
            .value("dynamic")
            .is_none_or(|dynamic| *dynamic == false) =>
        {
            Span::Static
        }
        ("tensor", _) => Span::Tensor,
        ("group", Some(size)) => Span::Group(size),
        _ => Span::Token,
    };
    Ok(Some(Quantiser::plain(grid, span)))
}
