//! Sizes past which input is refused before anything is allocated for it.

/// Ranks of a run or a trace.
pub const RANKS: usize = 1024;
/// Rows of a batch.
pub const BATCH: usize = 1024;
/// Positions of one prompt, or of one decoded text.
pub const POSITIONS: usize = 32_768;
/// Bytes of one prompt's text, checked before it is tokenised.
pub const PROMPT_BYTES: usize = 16 * POSITIONS;
/// Rows times positions of one stack.
pub const TOKENS: usize = 262_144;
/// Bytes of a case file.
pub const CASE_BYTES: u64 = 4 << 20;
/// Levels of nesting in a case file.
pub const CASE_DEPTH: usize = 16;
/// Values of one tensor of a trace.
pub const TENSOR_VALUES: usize = u32::MAX as usize;
/// Bytes of `trace.json`, or of the header of one trace file.
pub const HEADER_BYTES: u64 = 100_000_000;
/// Any one size of a model: a width, the vocabulary, the heads, the buckets or their distance.
pub const MODEL_SIZE: usize = 1 << 20;
/// Blocks of one stack.
pub const BLOCKS: usize = 1024;
/// Elements of one weight.
pub const WEIGHT_ELEMENTS: u64 = 1 << 31;
/// Bytes of one of a model's JSON files.
pub const MODEL_JSON_BYTES: u64 = 64 << 20;
/// Values and tensors in the header of a GGUF.
pub const GGUF_VALUES: usize = 4 << 20;
/// Experts of one mixture in a GGUF.
pub const EXPERTS: usize = 4096;
/// Seconds of a timeout: a week.
pub const TIMEOUT_SECONDS: f64 = 604_800.0;
/// Ranks of a sweep of collectives. With more, bf16 could not hold an exact sum of varied terms.
pub const COLLECTIVE_RANKS: usize = 128;
/// Bytes of one rank's part in a collective.
pub const COLLECTIVE_BYTES: usize = 1 << 30;
/// Bytes of the results of an all-gather on one machine.
pub const COLLECTIVE_MACHINE_BYTES: u64 = 4 << 30;
/// Repetitions of one call at one count.
pub const COLLECTIVE_REPETITIONS: usize = 100_000;
/// Combinations of the values of `--env`.
pub const COLLECTIVE_SETTINGS: usize = 256;
