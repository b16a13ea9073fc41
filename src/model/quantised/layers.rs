//! Finds the tensors of each quantised layer, and checks their shapes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::affine::Affine;
use super::method::{Columns, Group, Method, Storage};
use super::table::{Packing, Recent, Table};
use crate::model::decoded::Quantised;
use crate::model::stored::{Archive, Raw};
use crate::quantisation::{Rule, Span};

/// The values of an MXFP4 block.
const MX_BLOCK: usize = 32;

pub struct Layer {
    /// `[out, in]`, perhaps after an axis of experts.
    pub shape: Vec<usize>,
    pub weight: Affine,
    pub is_transposed: bool,
}

pub struct Files {
    tensors: BTreeMap<String, Raw>,
    used: BTreeSet<String>,
    recent: Arc<Recent>,
}

impl Files {
    pub fn new(archives: &[Archive]) -> Self {
        let tensors = archives.iter().flat_map(Archive::raw);
        Self {
            tensors: tensors.map(|raw| (raw.name.clone(), raw)).collect(),
            used: BTreeSet::new(),
            recent: Arc::default(),
        }
    }

    pub fn names(&self) -> Vec<String> {
        self.tensors.keys().cloned().collect()
    }

    /// By the name of the dequantised weight. A layer that the config leaves out is none of them.
    pub fn layers(&mut self, method: &Method) -> Result<BTreeMap<String, Layer>> {
        let mut layers = BTreeMap::new();
        for name in self.names() {
            let ends = |suffix| name.strip_suffix(suffix);
            let found = match &method.storage {
                Storage::Scaled(groups) => {
                    let weight = ends("_packed").unwrap_or(&name);
                    let is_narrow = !["F32", "F16", "BF16"].contains(&&*self.tensors[&name].dtype);
                    let is_weight = weight.ends_with(".weight") || weight.ends_with("_proj");
                    (is_weight && (is_narrow || self.scale_name(weight).is_some()))
                        .then(|| (weight.to_owned(), self.scaled(&name, weight, groups)))
                }
                Storage::Columns(columns) => ends(".qweight")
                    .map(|module| (format!("{module}.weight"), self.columns(module, columns))),
                Storage::Blocks => {
                    ends("_blocks").map(|weight| (weight.to_owned(), self.blocks(weight)))
                }
            };
            if let Some((weight, layer)) = found {
                layers.insert(weight, layer?);
            }
        }
        Ok(layers)
    }

    /// The tensors that were read, and all others of the same modules but their biases.
    pub fn replaced(&self, layers: &BTreeMap<String, Layer>) -> Vec<String> {
        let is_beside = |name: &str| {
            let (module, leaf) = name.rsplit_once('.').unwrap_or_default();
            leaf != "bias" && layers.contains_key(&format!("{module}.weight"))
        };
        let names = self.names().into_iter();
        names
            .filter(|name| self.used.contains(name) || is_beside(name))
            .collect()
    }

    fn take(&mut self, name: &str) -> Result<Raw> {
        self.used.insert(name.to_owned());
        let raw = self.tensors.get(name).cloned().with_context(|| {
            format!("they lack {name}, which quantization_config calls for: download or save the model again")
        })?;
        ensure!(raw.length > 0, "{name} is empty");
        Ok(raw)
    }

    /// It must have this shape, but for axes of one element.
    fn take_shaped(&mut self, name: &str, shape: &[usize]) -> Result<Raw> {
        let raw = self.take(name)?;
        ensure!(
            is_alike(&raw.shape, shape),
            "{name} has shape {:?}, where its weight and quantization_config call for {shape:?}",
            raw.shape
        );
        Ok(raw)
    }

    fn vector(&mut self, name: &str, length: usize) -> Result<Vec<f32>> {
        let table = Table::plain(self.take_shaped(name, &[length])?, length)?;
        Ok(table.read(0..1, 0..length)?.into_iter().collect())
    }

    pub fn scalar(&mut self, name: &str) -> Result<f32> {
        Ok(self.vector(name, 1)?[0])
    }

    /// The first of a module's tensors with these names.
    fn any_scalar(&mut self, module: &str, leaves: &[&str]) -> Result<Option<f32>> {
        let mut names = leaves.iter().map(|leaf| format!("{module}.{leaf}"));
        let name = names.find(|name| self.tensors.contains_key(name));
        name.map(|name| self.scalar(&name)).transpose()
    }

    /// The block of each of a weight's columns, if the files list them.
    fn groups(&mut self, name: &str, columns: usize, blocks: usize) -> Result<Option<Vec<u32>>> {
        if !self.tensors.contains_key(name) {
            return Ok(None);
        }
        let groups = self.vector(name, columns)?;
        // compressed-tensors leaves -1 where they are in order.
        if groups.iter().all(|&group| group == -1.0) {
            return Ok(None);
        }
        ensure!(
            groups
                .iter()
                .all(|&group| group >= 0.0 && (group as usize) < blocks),
            "{name} names a group outside the {blocks} that have scales"
        );
        Ok(Some(groups.into_iter().map(|group| group as u32).collect()))
    }

    fn scale_name(&self, weight: &str) -> Option<String> {
        let bare = weight
            .strip_suffix("weight")
            .map(|module| format!("{module}scale"));
        let names = [format!("{weight}_scale_inv"), format!("{weight}_scale")];
        let is_narrow = self
            .tensors
            .get(weight)
            .is_some_and(|raw| raw.dtype.contains('8'));
        (names.into_iter().chain(bare.filter(|_| is_narrow)))
            .find(|name| self.tensors.contains_key(name))
    }

    /// The codes that are stored as `name`, their shape, and the name of their format.
    fn codes(
        &mut self,
        name: &str,
        weight: &str,
        group: &Group,
    ) -> Result<(Table, Vec<usize>, String)> {
        let raw = self.take(name)?;
        let mut shape = raw.shape.clone();
        let [.., _, stride] = shape[..] else {
            bail!("{name} has shape {shape:?}, which is no matrix");
        };
        let (table, width, format) = match &*raw.dtype {
            "F8_E4M3" => (Table::plain(raw, stride)?, stride, "fp8".into()),
            "F8_E5M2" => (Table::plain(raw, stride)?, stride, "fp8_e5m2".into()),
            "I8" | "U8" if group.is_float => {
                (Table::e2m1(raw, stride)?, 2 * stride, "mxfp4".into())
            }
            "I8" => (
                Table::plain(raw, stride)?,
                stride,
                format!("int{}", group.bits.unwrap_or(8)),
            ),
            "I32" => {
                let bits = checked_bits(name, group.bits.unwrap_or(0))?;
                let stated = self.vector(&format!("{weight}_shape"), shape.len())?;
                let width = stated[shape.len() - 1] as usize;
                ensure!(
                    width.div_ceil(32 / bits) == stride,
                    "{name} has shape {shape:?}, which is not {weight}_shape, {stated:?}, in {bits} bits"
                );
                let table =
                    Table::packed(raw, bits, Packing::Columns, |code| code - (1 << (bits - 1)))?;
                (table, width, format!("int{bits}"))
            }
            other => bail!("{name} is {other}, and has scales: save the model compressed"),
        };
        shape.pop();
        shape.push(width);
        Ok((table, shape, format))
    }

    fn scaled(&mut self, name: &str, weight: &str, groups: &[Group]) -> Result<Layer> {
        let module = weight.strip_suffix(".weight").unwrap_or(weight);
        let names = |group: &&Group| group.targets.iter().any(|target| target.is_match(module));
        let group = (groups.iter().find(names))
            .or(groups.iter().find(|group| group.targets.is_empty()))
            .with_context(|| {
                format!("{name} is quantised, and no group of quantization_config has it")
            })?;
        let (codes, shape, mut format) = self.codes(name, weight, group)?;
        let (experts, [height, width]) = (
            &shape[..shape.len() - 2],
            [2, 1].map(|back| shape[shape.len() - back]),
        );

        let scale_name = self.scale_name(weight).unwrap_or(format!("{weight}_scale"));
        let grid = |block: [usize; 2]| {
            [
                experts,
                &[height.div_ceil(block[0]), width.div_ceil(block[1])],
            ]
            .concat()
        };
        let stored = self.take(&scale_name)?;
        let is_nvfp4 = format == "mxfp4" && stored.dtype == "F8_E4M3";
        let blocks = match format == "mxfp4" && !is_nvfp4 {
            true => &[[1, MX_BLOCK]][..],
            false => &group.blocks,
        };
        let fitting = blocks
            .iter()
            .find(|&&block| is_alike(&stored.shape, &grid(block)));
        let block = *fitting.unwrap_or(&blocks[0]);
        let (grid, across) = (grid(block), width.div_ceil(block[1]));
        let scales = Table::plain(self.take_shaped(&scale_name, &grid)?, across)?;

        let zeros =
            (group.has_zeros).then(|| self.zeros(&format!("{weight}_zero_point"), &grid, group));
        let mut global = [1.0, 1.0];
        if is_nvfp4 {
            format = "nvfp4".to_owned();
            // ModelOpt's is a factor, and compressed-tensors' a divisor.
            match self.any_scalar(module, &["weight_scale_2"])? {
                Some(factor) => global[0] = factor,
                None => global[1] = self.scalar(&format!("{weight}_global_scale"))?,
            }
        }
        let tensor_scale = match grid.iter().all(|&blocks| blocks == 1) {
            true => Some(self.scalar(&scale_name)?),
            false => is_nvfp4.then_some(global[0] / global[1]),
        };
        let weight = Affine {
            codes,
            scales,
            zeros: zeros.transpose()?,
            height,
            block,
            groups: self.groups(&format!("{weight}_g_idx"), width, across)?,
            global,
            about: Quantised {
                input: group.input,
                input_scales: self.input_scale(module, group)?.map(|scale| [scale; 2]),
                tensor_scale,
                ..about(&format, group.has_zeros)
            },
        };
        Ok(Layer {
            shape,
            weight,
            is_transposed: false,
        })
    }

    /// Those of packed weights are packed too, down their columns.
    fn zeros(&mut self, name: &str, grid: &[usize], group: &Group) -> Result<Table> {
        match (&*self.take(name)?.dtype, grid) {
            ("I32", &[down, across]) => {
                let bits = checked_bits(name, group.bits.unwrap_or(0))?;
                let mut raw = self.take_shaped(name, &[down.div_ceil(32 / bits), across])?;
                raw.shape = vec![down.div_ceil(32 / bits), across];
                Table::packed(raw, bits, Packing::Rows, |code| code - (1 << (bits - 1)))
            }
            _ => Table::plain(self.take_shaped(name, grid)?, grid[grid.len() - 1]),
        }
    }

    fn input_scale(&mut self, module: &str, group: &Group) -> Result<Option<f32>> {
        let is_stored =
            (group.input).is_some_and(|x| x.span == Span::Static || x.rule == Rule::Nvfp4);
        if !is_stored {
            return Ok(None);
        }
        let global = self.any_scalar(module, &["input_global_scale"])?;
        match global
            .map(f32::recip)
            .or(self.any_scalar(module, &["activation_scale"])?)
        {
            Some(scale) => Ok(Some(scale)),
            None => self.scalar(&format!("{module}.input_scale")).map(Some),
        }
    }

    /// The files have each tensor as `[in, out]`. AWQ packs the outputs, and GPTQ the inputs.
    fn columns(&mut self, module: &str, method: &Columns) -> Result<Layer> {
        let [qweight, qzeros, scales] =
            ["qweight", "qzeros", "scales"].map(|x| format!("{module}.{x}"));
        let (codes, stored) = (
            self.take(&qweight)?,
            [self.take(&qzeros)?, self.take(&scales)?],
        );
        let (&[rows, columns], &[_, packed], &[down, outputs]) =
            (&codes.shape[..], &stored[0].shape[..], &stored[1].shape[..])
        else {
            bail!("{qweight}, {qzeros} and {scales} must be matrices");
        };
        let bits = checked_bits(
            &qweight,
            method.sizes.map_or(32 * packed / outputs, |[bits, _]| bits),
        )?;
        ensure!(
            bits == 4 || !method.is_awq,
            "{qweight} has {bits} bits: AWQ is read in 4"
        );
        let (width, height, packing) = match method.is_awq {
            true => (rows, columns * 8, [Packing::AwqColumns; 2]),
            false => (
                rows * (32 / bits),
                columns,
                [Packing::Rows, Packing::Columns],
            ),
        };
        let group = method
            .sizes
            .map_or(width.div_ceil(down), |[_, group]| group);
        let blocks = width.div_ceil(group);
        let scales = Table::plain(self.take_shaped(&scales, &[blocks, height])?, height)?;
        let shape = [blocks, height.div_ceil(32 / bits)];
        let mut zeros = self.take_shaped(&qzeros, &shape)?;
        zeros.shape = shape.into();
        let zero = |code| (code + method.zero_offset) & ((1 << bits) - 1);
        let weight = Affine {
            codes: Table::packed(codes, bits, packing[0], |code| code)?.transposed(&self.recent),
            scales: scales.transposed(&self.recent),
            zeros: Some(Table::packed(zeros, bits, packing[1], zero)?.transposed(&self.recent)),
            height,
            block: [1, group],
            groups: self.groups(&format!("{module}.g_idx"), width, blocks)?,
            global: [1.0; 2],
            about: about(if method.is_awq { "awq" } else { "gptq" }, true),
        };
        Ok(Layer {
            shape: vec![height, width],
            weight,
            is_transposed: false,
        })
    }

    fn blocks(&mut self, weight: &str) -> Result<Layer> {
        let codes = self.take(&format!("{weight}_blocks"))?;
        let &[experts, height, blocks, 16] = &codes.shape[..] else {
            bail!(
                "{} has shape {:?}, and not [experts, rows, blocks, 16]",
                codes.name,
                codes.shape
            );
        };
        let scales = self.take_shaped(&format!("{weight}_scales"), &[experts, height, blocks])?;
        let weight = Affine {
            codes: Table::e2m1(codes, blocks * MX_BLOCK / 2)?,
            scales: Table::plain(scales, blocks)?,
            zeros: None,
            height,
            block: [1, MX_BLOCK],
            groups: None,
            global: [1.0; 2],
            about: about("mxfp4", false),
        };
        Ok(Layer {
            shape: vec![experts, height, blocks * MX_BLOCK],
            weight,
            is_transposed: true,
        })
    }
}

fn about(format: &str, has_zeros: bool) -> Quantised {
    Quantised {
        format: format.to_owned(),
        has_scales: true,
        has_zeros,
        ..Quantised::default()
    }
}

fn is_alike(a: &[usize], b: &[usize]) -> bool {
    (a.iter().filter(|&&size| size != 1)).eq(b.iter().filter(|&&size| size != 1))
}

fn checked_bits(name: &str, bits: usize) -> Result<usize> {
    ensure!(
        [2, 4, 8].contains(&bits),
        "{name} has {bits} bits: only 2, 4 and 8 are read"
    );
    Ok(bits)
}
