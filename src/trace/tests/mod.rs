//! Files here are built byte by byte, as another program would write them.

mod compacting;
mod damage;
mod reading;
mod writing;

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;
use crate::support::dtype::Dtype;
use crate::support::limits;

/// A name, a safetensors type, a shape and the bytes.
type Raw<'a> = (&'a str, &'a str, &'a [usize], Vec<u8>);

fn safetensors_file(tensors: &[Raw], metadata: Value) -> Vec<u8> {
    let mut header = format!("{{\"__metadata__\":{metadata}");
    let mut data = Vec::<u8>::new();
    for (name, dtype, shape, bytes) in tensors {
        let offsets = [data.len(), data.len() + bytes.len()];
        let entry = json!({"dtype": dtype, "shape": shape, "data_offsets": offsets});
        header += &format!(",{}:{entry}", json!(name));
        data.extend(bytes);
    }
    header += "}";
    [
        &(header.len() as u64).to_le_bytes(),
        header.as_bytes(),
        &data,
    ]
    .concat()
}

fn plain(tensors: &[Raw]) -> Vec<u8> {
    safetensors_file(tensors, json!({}))
}

/// A file with one value, named `name`.
fn single(name: &str) -> Vec<u8> {
    plain(&[(name, "F32", &[1, 1], f32s(&[1.0]))])
}

fn npy_file(descr: &str, fortran: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': {descr}, 'fortran_order': {fortran}, 'shape': {shape}, }}\n");
    let length = (header.len() as u16).to_le_bytes();
    [b"\x93NUMPY\x01\x00", &length[..], header.as_bytes(), data].concat()
}

fn f32s(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|x| x.to_le_bytes()).collect()
}

fn folder_of(files: &[(&str, Vec<u8>)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, bytes) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
    folder
}

fn open(files: &[(&str, Vec<u8>)]) -> (Trace, TempDir) {
    let folder = folder_of(files);
    (Trace::open(folder.path()).unwrap(), folder)
}

fn first_piece(trace: &Trace, name: &str) -> Array3<f32> {
    trace.read(&trace.pieces(0, name).unwrap()[0]).unwrap()
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, words: &[&str]) {
    let message = format!("{:#}", result.err().expect("it should fail"));
    for word in words {
        assert!(message.contains(word), "no {word:?} in: {message}");
    }
}

#[track_caller]
fn assert_refused(files: &[(&str, Vec<u8>)], words: &[&str]) {
    assert_fails(Trace::open(folder_of(files).path()), words);
}

#[test]
fn a_trace_can_be_shared_between_threads() {
    let (trace, _folder) = open(&[("rank0.safetensors", single("x"))]);
    let read = std::thread::scope(|scope| scope.spawn(|| first_piece(&trace, "x")).join());
    assert_eq!(read.unwrap().sum(), 1.0);
}
