//! Seeded mutations of traces and case files. Whatever it is given, the binary must end with one
//! of its exit codes, within a bound on its memory.
//!
//! `DIFFTEST_FUZZ=FIRST..END` chooses the seeds, for a longer run or to repeat a failure.

#![cfg(target_os = "linux")]

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

const MODEL: &str = "--model seeded:tiny --max-new-tokens 2";
/// An allocation past 1 GiB aborts the process, and an endless loop is killed.
const BOUNDED: &str = "ulimit -v 1048576 && ulimit -t 60 && exec \"$0\" \"$@\"";

const NUMBERS: [u64; 12] = [
    0,
    1,
    2,
    3,
    7,
    1023,
    1024,
    32_767,
    1 << 31,
    1 << 32,
    1 << 63,
    u64::MAX,
];
const WORDS: &str = "[|]|{|}|: |- |\n|\r|\t|'|\"|&a |*a|!!binary |? |<<: |---\n|#|\u{feff}|\0|é|\
                     -1|1e999|.nan|null|,|(|)|[[[[[[[[[[[[[[[[[[[[|99999999999999999999";
const CASE: &str = "# A case\nmodel: seeded:tiny\ninput_ids:\n  - &a [5, 6, 7, 1]\n  - *a\n  - \
                    [9, 1]\ntp: 2\ndtype: bf16\nmax_new_tokens: 2\nignore_eos: true\ntimeout: 30\n\
                    inject: [\"wrong-shard:rank=1@encoder.block.1\"]\nrequire:\n  - 'lm_*'\n\
                    expect: diverged\n";

/// SplitMix64.
struct Random(u64);

impl Random {
    fn below(&mut self, n: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (z ^ (z >> 31)) as usize % n.max(1)
    }

    fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())].clone()
    }

    /// One edit within the first `reach` bytes.
    fn damage(&mut self, bytes: &mut Vec<u8>, reach: usize) {
        let at = self.below(reach.min(bytes.len()));
        let end = (at + 1 + self.below(8)).min(bytes.len());
        let (span, new) = match self.below(6) {
            0 => (at..bytes.len(), Vec::new()),
            1 => (at..end, Vec::new()),
            2 => (at..end, (at..end).map(|_| self.below(256) as u8).collect()),
            3 => (at..at, self.pick(&Vec::from_iter(WORDS.split('|'))).into()),
            _ => {
                let digit = bytes[at..].iter().position(u8::is_ascii_digit);
                let span = digit.map_or(at..at, |n| at + n..at + n + 1);
                (span, self.pick(&NUMBERS).to_string().into())
            }
        };
        bytes.splice(span, new);
    }
}

fn seeds() -> Range<u64> {
    let range = env::var("DIFFTEST_FUZZ").unwrap_or("0..60".to_owned());
    let (first, end) = range.split_once("..").expect("DIFFTEST_FUZZ=FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

/// Runs the binary, and returns its exit code.
fn survives(desk: &Path, arguments: &str, seed: u64) -> i32 {
    let output = Command::new("sh")
        .args(["-c", BOUNDED, env!("CARGO_BIN_EXE_difftest")])
        .args(arguments.split(' '))
        .current_dir(desk)
        .env("HF_HUB_OFFLINE", "1")
        // Each thread and arena reserves address space, which must not depend on the machine.
        .env("RAYON_NUM_THREADS", "1")
        .env("MALLOC_ARENA_MAX", "1")
        .output()
        .unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    let code = output.status.code().unwrap_or(-1);
    assert!(
        (0..=3).contains(&code) && !stderr.contains("panicked"),
        "DIFFTEST_FUZZ={seed}..{}: `{arguments}` ended with {}: {stderr}",
        seed + 1,
        output.status
    );
    code
}

/// Runs `attempt` for each seed in a folder of its own.
fn fuzz(attempt: impl Fn(&Path, &mut Random, u64) -> i32) {
    let mut codes = BTreeMap::<i32, usize>::new();
    for seed in seeds() {
        let desk = TempDir::new().unwrap();
        let code = attempt(desk.path(), &mut Random(seed), seed);
        *codes.entry(code).or_default() += 1;
    }
    println!("runs by exit code: {codes:?}");
    // Mutations that are all refused, or all harmless, try too little.
    assert!(seeds().count() < 60 || (codes.len() > 1 && codes.contains_key(&2)));
}

type Tensors = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

/// The two ranks of a healthy run.
fn healthy() -> [Tensors; 2] {
    let desk = TempDir::new().unwrap();
    let prompts = "--input-ids 5,6,7,1 --input-ids 9,1";
    let arguments = format!("layer-by-layer {MODEL} {prompts} --save-trace t");
    assert_eq!(survives(desk.path(), &arguments, 0), 0);
    ["t/rank0", "t/rank1"].map(|rank| {
        let mut tensors = Tensors::new();
        for file in fs::read_dir(desk.path().join(rank)).unwrap() {
            let bytes = fs::read(file.unwrap().path()).unwrap();
            for (name, view) in SafeTensors::deserialize(&bytes).unwrap().tensors() {
                let tensor = (view.dtype(), view.shape().into(), view.data().into());
                tensors.insert(name, tensor);
            }
        }
        tensors
    })
}

fn serialize(tensors: &Tensors) -> Vec<u8> {
    let views = tensors.iter().map(|(name, (dtype, shape, bytes))| {
        (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
    });
    safetensors::serialize(views, None).unwrap()
}

/// An edit that leaves a valid file, so that it reaches the judge.
fn mutate(tensors: &mut Tensors, random: &mut Random) {
    let is_input = |name: &str| name.contains("_ids") || name.contains("_mask");
    let wants_input = random.below(4) == 0;
    let names = tensors.keys().filter(|name| is_input(name) == wants_input);
    let names: Vec<_> = names.cloned().collect();
    if names.is_empty() {
        return;
    }
    let mut name = random.pick(&names);
    let (mut dtype, mut shape, mut bytes) = tensors.remove(&name).unwrap();
    let size = dtype.bitsize() / 8;
    match random.below(9) {
        0 => return,
        1 => {
            let share = 2 + random.below(30);
            tensors.retain(|name, _| is_input(name) || random.below(share) == 0);
        }
        2 => {
            name = format!(
                "{}@{}",
                name.split('@').next().unwrap(),
                random.pick(&NUMBERS)
            )
        }
        3 => name = random.pick(&names),
        4 => shape.reverse(),
        5 => dtype = random.pick(&[Dtype::F16, Dtype::F32, Dtype::F64, Dtype::I64, Dtype::U8]),
        6 => {
            let axis = random.below(shape.len());
            shape[axis] = random.pick(&[0, 1, 3, shape[axis] + 1, shape[axis] * 2]);
        }
        // Zero, huge, or not a number.
        7 => bytes.fill(random.pick(&[0, 0x7f, 0xff])),
        _ => {
            let at = random.below(bytes.len() / size) * size;
            let value = random.pick(&[0, 1, 0x7f80, 0xff7f, 0x7fc0, u64::MAX]);
            let bytes = bytes.iter_mut().skip(at).take(size);
            bytes.zip(value.to_le_bytes()).for_each(|(a, b)| *a = b);
        }
    }
    bytes.resize(shape.iter().product::<usize>() * dtype.bitsize() / 8, 0);
    tensors.insert(name, (dtype, shape, bytes));
}

fn metadata(random: &mut Random) -> Value {
    let mut table = Map::new();
    for (key, values) in [
        ("world_size", json!([1, 2, 2, 3, 64, 1024, -1])),
        ("recorded_ranks", json!([[0], [1], [0, 1], [0, 5]])),
        ("compute_dtype", json!(["bf16", "f16", "tf32", "f32"])),
        ("weight_dtype", json!(["bf16", "f16", "f32"])),
        ("decoding", json!(["greedy", "greedy", "sampled"])),
    ] {
        if random.below(4) == 0 {
            table.insert(key.to_owned(), random.pick(values.as_array().unwrap()));
        }
    }
    table.into()
}

fn write(desk: &Path, files: impl IntoIterator<Item = (&'static str, Vec<u8>)>) {
    for (name, bytes) in files {
        let path = desk.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
}

fn read_trace(desk: &Path, seed: u64) -> i32 {
    survives(desk, "inspect t --model seeded:tiny", seed);
    survives(desk, &format!("layer-by-layer {MODEL} --trace t"), seed)
}

#[test]
fn the_judge_survives_valid_files_with_wrong_tensors() {
    let healthy = healthy();
    fuzz(|desk, random, seed| {
        let mut ranks = healthy.clone();
        for _ in 0..=random.below(3) {
            // The same edit on both ranks, or on one.
            let edit = random.below(usize::MAX) as u64;
            for tensors in &mut ranks[random.pick(&[0..1, 1..2, 0..2])] {
                mutate(tensors, &mut Random(edit));
            }
        }
        let files = [
            ("t/rank0.safetensors", serialize(&ranks[0])),
            ("t/rank1.safetensors", serialize(&ranks[1])),
            ("t/trace.json", metadata(random).to_string().into()),
        ];
        write(desk, files);
        read_trace(desk, seed)
    });
}

#[test]
fn the_trace_reader_survives_damaged_files() {
    let [mut tensors, _] = healthy();
    tensors.retain(|name, _| name == "encoder.embed_tokens" || name == "attention_mask");
    let header = "{'descr': '<i2', 'fortran_order': False, 'shape': (2, 4), }\n";
    let ids = [5, 6, 7, 1, 9, 1, 0, 0].map(i16::to_le_bytes).concat();
    let length = (header.len() as u16).to_le_bytes();
    let npy = [b"\x93NUMPY\x01\0", &length[..], header.as_bytes(), &ids].concat();
    let json = json!({"difftest_trace": 1, "world_size": 2, "recorded_ranks": [0]});
    fuzz(|desk, random, seed| {
        let mut files = [
            ("t/rank0/0.safetensors", serialize(&tensors)),
            ("t/rank0/input_ids.npy", npy.clone()),
            ("t/trace.json", json.to_string().into()),
        ];
        let chosen = random.below(files.len());
        let bytes = &mut files[chosen].1;
        if chosen == 0 && random.below(4) > 0 {
            // Edit the header and keep its length true, so that the parser gets to see it.
            let length = u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize;
            let mut header = bytes[8..8 + length].to_vec();
            random.damage(&mut header, length);
            let prefix = (header.len() as u64).to_le_bytes();
            bytes.splice(..8 + length, prefix.into_iter().chain(header));
        } else {
            random.damage(bytes, 200);
        }
        write(desk, files);
        read_trace(desk, seed)
    });
}

#[test]
fn the_case_reader_survives_damaged_files() {
    fuzz(|desk, random, seed| {
        let mut case = CASE.as_bytes().to_vec();
        for _ in 0..=random.below(2) {
            random.damage(&mut case, usize::MAX);
        }
        write(desk, [("case.yaml", case)]);
        survives(desk, &format!("layer-by-layer case.yaml {MODEL}"), seed)
    });
}

/// A Llama of one block with tensors in Q8_0, and where its header ends.
fn gguf() -> (Vec<u8>, usize) {
    let text = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let typed = |kind: u32, value: &[u8]| [&kind.to_le_bytes(), value].concat();
    let whole = |n: u32| typed(4, &n.to_le_bytes());
    let tokens = ["<s>", "a", "b", "ab"].map(text).concat();
    let keys = [
        ("general.architecture", typed(8, &text("llama"))),
        ("general.alignment", whole(32)),
        ("llama.block_count", whole(1)),
        ("llama.embedding_length", whole(32)),
        ("llama.feed_forward_length", whole(32)),
        ("llama.attention.head_count", whole(2)),
        ("llama.rope.dimension_count", whole(16)),
        ("tokenizer.ggml.model", typed(8, &text("llama"))),
        ("tokenizer.ggml.bos_token_id", whole(0)),
        (
            "tokenizer.ggml.tokens",
            typed(9, &typed(8, &[&4_u64.to_le_bytes(), &tokens[..]].concat())),
        ),
    ];
    let in_block = "attn_norm attn_q attn_k attn_v attn_output ffn_norm ffn_gate ffn_up ffn_down";
    let names = in_block.split(' ').map(|name| format!("blk.0.{name}"));
    let names = Vec::from_iter(names.chain(["token_embd", "output_norm"].map(String::from)));

    let counts = [names.len(), keys.len()].map(|count| (count as u64).to_le_bytes());
    let mut bytes = [b"GGUF\x03\0\0\0", counts.as_flattened()].concat();
    (keys.iter()).for_each(|(key, value)| bytes.extend([&text(key), &value[..]].concat()));
    let (mut data, mut random) = (Vec::new(), Random(0));
    for name in names {
        let is_norm = name.ends_with("norm");
        let (axes, kind) = if is_norm { (1, 0) } else { (2, 8) };
        bytes.extend(text(&format!("{name}.weight")));
        bytes.extend(typed(axes, &32_u64.to_le_bytes().repeat(axes as usize)));
        bytes.extend(typed(kind, &(data.len() as u64).to_le_bytes()));
        for _ in 0..32 {
            match is_norm {
                true => data.extend(1.0_f32.to_le_bytes()),
                false => data.extend(
                    [0, 0x18]
                        .into_iter()
                        .chain((0..32).map(|_| random.below(256) as u8)),
                ),
            }
        }
    }
    let header = bytes.len();
    bytes.resize(header.next_multiple_of(32), 0);
    ([bytes, data].concat(), header)
}

#[test]
fn the_gguf_reader_survives_damaged_files() {
    const RUN: &str = "layer-by-layer --model m.gguf --prompt ab --max-new-tokens 1 --device cpu";
    let (healthy, header) = gguf();
    fuzz(|desk, random, seed| {
        let mut bytes = healthy.clone();
        match random.below(8) {
            0 => bytes.truncate(random.below(bytes.len())),
            1 => random.damage(&mut bytes, usize::MAX),
            // A count, a length or an offset, with all that follows still in its place.
            _ => {
                let number = random.pick(&NUMBERS).to_le_bytes();
                let (at, length) = (random.below(header), random.pick(&[1, 4, 8]));
                bytes[at..at + length].copy_from_slice(&number[..length]);
            }
        }
        write(desk, [("m.gguf", bytes)]);
        survives(desk, RUN, seed)
    });
    let desk = TempDir::new().unwrap();
    write(desk.path(), [("m.gguf", healthy)]);
    assert_eq!(survives(desk.path(), RUN, 0), 0);
}
