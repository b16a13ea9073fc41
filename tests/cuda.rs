//! The binary on the CUDA device, through the real NVRTC and a stand-in driver and cuBLAS.
#![cfg(target_os = "linux")]

mod presets;
mod standin;

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Output};
use std::{env, fs};

use serde_json::Value;
use standin::Standin;
use tempfile::TempDir;

const BINARY: &str = env!("CARGO_BIN_EXE_difftest");
const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// A padded batch, decoded far enough to outgrow the cache several times.
const BATCH: &str = "--prompt Name_a_river,_any_river. --prompt Why? --prompt Who_goes? \
                     --max-new-tokens 12 --ignore-eos";
const QUICK: &str = "--model seeded:tiny --input-ids 5,6,7,1 --max-new-tokens 2";

fn difftest(arguments: &str) -> Command {
    let mut command = Command::new(BINARY);
    command.args(["layer-by-layer", "--format", "json"]);
    command.args(arguments.split_whitespace());
    command
}

/// Runs through the stand-in, which must reject no call.
fn run(standin: &Standin, arguments: &str, variables: &[(&str, &str)]) -> Output {
    let mut command = difftest(arguments);
    command.envs(standin.env()).envs(variables.iter().copied());
    let output = command.output().unwrap();
    assert_eq!(standin.rejections(), [""; 0], "{arguments}");
    output
}

fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

#[track_caller]
fn report(output: &Output, verdict: &str) -> Value {
    let report: Value = serde_json::from_slice(&output.stdout)
        .unwrap_or_else(|_| panic!("no report: {}", stderr(output)));
    assert_eq!(report["verdict"], verdict, "{:#}", report["findings"][0]);
    report
}

#[track_caller]
fn assert_refused(output: &Output, words: &[&str]) {
    let message = stderr(output);
    assert_eq!(output.status.code(), Some(2), "{message}");
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
    assert!(!message.contains("panicked"), "{message}");
}

fn count(standin: &Standin, line: &str) -> usize {
    standin.log().iter().filter(|found| *found == line).count()
}

#[test]
fn with_no_gpu_cuda_is_refused_and_auto_takes_the_cpu() {
    let run = |device| {
        let mut command = difftest(&format!("{QUICK} --device {device}"));
        command.env("CUDA_VISIBLE_DEVICES", "").output().unwrap()
    };
    assert_refused(&run("cuda"), &["--device cuda", "CUDA driver"]);
    let auto = run("auto");
    report(&auto, "consistent");
    assert!(stderr(&auto).contains("using the CPU"));
}

#[test]
#[ignore = "needs tools/setup/cuda"]
fn the_standin_rejects_misuse() {
    let (standin, folder) = (Standin::new(), TempDir::new().unwrap());
    let program = folder.path().join("rejections");
    let source = Path::new(ROOT).join("tests/standin/rejections.cpp");
    standin.compile(&source, &program, &[]);
    let mut command = Command::new(program);
    command.envs(standin.env()).env("STANDIN_GPUS", "2");
    let output = command.output().unwrap();
    let missed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{}\n{missed}", output.status);
    assert_eq!(count(&standin, "rejected: a leading dimension"), 2);
}

/// The stand-in hands out a kernel only if the image is for its GPU and holds that kernel.
#[test]
#[ignore = "needs tools/setup/cuda"]
fn nvrtc_compiles_every_kernel_and_each_passes_the_self_test() {
    let images = [
        ("80", "cubin for sm_80"),
        ("90", "cubin for sm_90"),
        ("200", "PTX"),
    ];
    for (arch, image) in images {
        for dtype in ["bf16", "f16", "f32"] {
            let standin = Standin::new();
            let arguments = format!("{QUICK} --tp 2 --dtype {dtype}");
            let output = run(&standin, &arguments, &[("STANDIN_ARCH", arch)]);
            assert!(
                stderr(&output).contains("using CUDA"),
                "{}",
                stderr(&output)
            );
            report(&output, "consistent");
            // Once for the self-test, and once a rank.
            assert_eq!(count(&standin, image), 3);
        }
    }
}

#[test]
#[ignore = "needs tools/setup/cuda"]
fn healthy_runs_are_consistent() {
    let standin = Standin::new();
    for model in ["small", "tiny,ff=relu,tied=true"] {
        for dtype in ["bf16", "f16", "f32"] {
            for tp in 1..=3 {
                let settings = format!("--model seeded:{model} --dtype {dtype} --tp {tp}");
                println!("{settings}");
                let arguments = format!("{settings} {BATCH} --device cuda");
                report(&run(&standin, &arguments, &[]), "consistent");
            }
        }
    }
}

#[test]
#[ignore = "needs tools/setup/cuda"]
fn a_llama_is_consistent_and_its_faults_are_named() {
    let standin = Standin::new();
    let judge = |settings: &str, verdict| {
        let arguments = format!("--model seeded:{settings} {BATCH} --device cuda");
        report(&run(&standin, &arguments, &[]), verdict)
    };
    let long = "Down_the_river_to_the_sea,_".repeat(6);
    for settings in [
        "tiny-qwen2 --tp 4 --dtype f16 --padding right",
        "tiny-llama,bias=true,rope_scaling=llama3 --tp 3",
        &format!("tiny-llama,blocks=1,heads=2,kv_heads=1 --dtype f32 --prompt {long}"),
    ] {
        judge(settings, "consistent");
    }
    for fault in [
        "kv-head-mapping",
        "rope-position:variant=interleaved",
        "mask-ignored",
    ] {
        let report = judge(
            &format!("tiny-llama,blocks=1 --tp 1 --inject {fault}"),
            "diverged",
        );
        assert_eq!(
            report["findings"][0]["cause"].as_str(),
            fault.split(':').next()
        );
    }
}

#[test]
#[ignore = "needs tools/setup/cuda"]
fn every_family_is_consistent() {
    let standin = Standin::new();
    for arguments in presets::some_runs() {
        println!("{arguments}");
        let arguments = format!("{arguments} --device cuda");
        report(&run(&standin, &arguments, &[]), "consistent");
    }
}

#[test]
#[ignore = "needs tools/setup/cuda"]
fn lengths_and_widths_may_pass_a_block_of_threads() {
    let long = "Down_the_river_to_the_sea,_".repeat(11);
    let model = "seeded:tiny,blocks=1,heads=2,d_kv=136,d_model=300";
    let arguments = format!("--model {model} --prompt {long} {BATCH} --dtype f32 --device cuda");
    report(&run(&Standin::new(), &arguments, &[]), "consistent");
}

#[test]
#[ignore = "needs tools/setup/cuda"]
fn ranks_take_gpus_in_turn() {
    for pools in ["1", "0"] {
        let standin = Standin::new();
        let machine = [("STANDIN_GPUS", "3"), ("STANDIN_POOLS", pools)];
        let output = run(&standin, &format!("{QUICK} --tp 5 --device cuda"), &machine);
        report(&output, "consistent");
        // The first is also opened once before the run, and once to see that replay can use it.
        let contexts = [0, 1, 2].map(|gpu| count(&standin, &format!("context on GPU {gpu}")));
        assert_eq!(contexts, [4, 2, 1]);
    }
}

#[test]
#[ignore = "needs tools/setup/cuda"]
fn injected_faults_are_found_as_on_the_cpu() {
    let standin = Standin::new();
    for fault in [
        "position-bias-offset",
        "position-bias-offset:variant=batch-rank0",
        "head-order:variant=interleaved,rank=1",
        "cache-position",
        "bucket-direction",
        "mask-ignored",
        "vocab-mask",
        "partial-norm",
        "partial-norm:variant=last,size=16@decoder",
        "gate-up-swapped",
        "output-scale",
        "wrong-split-axis",
        "missing-all-reduce:rank=1@encoder.block.1",
        "residual-before-reduce",
        "attention-mask:variant=top-left",
        "attention-mask:variant=missing,start=0,count=2",
        "kv-cache:variant=nan",
        "kv-cache:variant=shifted",
        "partial-norm:variant=shards",
        "stale-buffer:variant=term",
    ] {
        let [cpu, cuda] = ["cpu", "cuda"].map(|device| {
            let arguments =
                format!("--model seeded:tiny {BATCH} --inject {fault} --device {device}");
            let report = report(&run(&standin, &arguments, &[]), "diverged");
            let fields = ["kind", "checkpoint", "ranks", "cause", "blamed_ranks"];
            fields.map(|field| report["findings"][0][field].clone())
        });
        assert!(cuda[1].is_string(), "{fault}");
        assert_eq!(cuda, cpu, "{fault}");
    }
}

#[test]
#[ignore = "needs tools/setup/cuda"]
fn a_broken_kernel_is_located_and_auto_avoids_it() {
    let first = "encoder.block.0.layer.0";
    for (kernel, right, wrong, checkpoint) in [
        (
            "attention",
            "queries - 1 - i]",
            "0]",
            ".SelfAttention.o.input",
        ),
        ("norm", "__syncthreads();", "", ".layer_norm"),
        ("add", "+ b[i]", "+ 1.05f * b[i]", ""),
    ] {
        let standin = Standin::with_broken_kernel(&format!("{kernel}.cu"), right, wrong);
        let arguments = format!("--model seeded:small,blocks=1 {BATCH}");
        let forced = run(&standin, &format!("{arguments} --device cuda"), &[]);
        let finding = &report(&forced, "diverged")["findings"][0];
        assert_eq!(finding["checkpoint"], format!("{first}{checkpoint}"));

        let auto = run(&standin, &arguments, &[]);
        report(&auto, "consistent");
        let note = format!("using the CPU: GPU 0 fails the self-test in bf16: {kernel}");
        assert!(stderr(&auto).contains(&note), "{}", stderr(&auto));
    }
}

#[test]
#[ignore = "needs tools/setup/cuda"]
fn a_kernel_that_fails_on_the_gpu_is_an_error_and_no_panic() {
    let standin = Standin::with_broken_kernel("norm.cu", "__sync", "if (thread) __sync");
    let run = |device| {
        let mut command = difftest(&format!("{QUICK} --device {device}"));
        command.envs(standin.env()).output().unwrap()
    };
    assert_refused(&run("cuda"), &["GPU 0", "CUDA_ERROR_LAUNCH_FAILED"]);
    assert!(standin.rejections()[0].contains("barrier"));
    report(&run("auto"), "consistent");
}

#[test]
#[ignore = "needs tools/setup/cuda"]
fn running_out_of_device_memory_is_a_clear_error() {
    let arguments = format!("--model seeded:small {BATCH} --device cuda");
    let output = run(&Standin::new(), &arguments, &[("STANDIN_MEMORY", "400000")]);
    assert_refused(&output, &["GPU 0", "ran out of memory", "--device cpu"]);
}

#[test]
#[ignore = "needs tools/setup/cuda"]
fn an_unusable_installation_is_refused_with_the_remedy() {
    let (standin, arguments) = (Standin::new(), format!("{QUICK} --device cuda"));
    for (variable, words) in [
        (("STANDIN_GPUS", "0"), ["found no GPU", "nvidia-smi"]),
        (("STANDIN_ARCH", "60"), ["sm_60", "older NVRTC"]),
        (("STANDIN_DRIVER", "12040"), ["CUDA 12.4", "nvrtc-cu12"]),
    ] {
        assert_refused(&run(&standin, &arguments, &[variable]), &words);
    }

    // A library that loads, and has none of the functions.
    for (library, remedy) in [
        ("libcuda.so", "NVIDIA's driver"),
        ("libnvrtc.so", "pip install nvidia-cuda-nvrtc"),
        ("libcublas.so", "pip install nvidia-cublas"),
    ] {
        let folder = TempDir::new().unwrap();
        let mut empty = Command::new("g++");
        empty.args(["-shared", "-x", "c++", "/dev/null", "-o", library]);
        assert!(empty.current_dir(&folder).status().unwrap().success());
        let rest = standin.env().swap_remove(0).1;
        let path = format!("{}:{}", folder.path().display(), rest.display());
        let output = run(&standin, &arguments, &[("LD_LIBRARY_PATH", &path)]);
        assert_refused(&output, &["has no function", remedy]);
    }
}

fn gpu_check() -> Command {
    let mut command = Command::new(Path::new(ROOT).join("tools/gpu-check"));
    command.args([BINARY, "--shape", "tiny"]);
    command
}

#[test]
fn gpu_check_fails_clearly_with_no_gpu() {
    let output = gpu_check().env("CUDA_VISIBLE_DEVICES", "").output();
    assert_refused(&output.unwrap(), &["CUDA driver", "nothing was checked"]);
}

#[test]
#[ignore = "needs tools/setup/cuda"]
fn gpu_check_passes_healthy_kernels_and_fails_a_broken_one() {
    // The real compute-sanitizer and PyTorch cannot use the stand-in.
    let folder = TempDir::new().unwrap();
    for (name, script) in [
        ("compute-sanitizer", r#"shift 8; exec "$@""#),
        ("bare-python", r#"exec python3 -S "$@""#),
    ] {
        let path = folder.path().join(name);
        fs::write(&path, format!("#!/bin/sh\n{script}\n")).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
    }
    let path = format!("{}:{}", folder.path().display(), env::var("PATH").unwrap());
    let check = |standin: Standin, code, lines: &[&str]| {
        let mut command = gpu_check();
        command.envs(standin.env()).env("PATH", &path);
        let output = command.env("PYTHON", "bare-python").output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        assert_eq!(output.status.code(), Some(code), "{text}");
        assert!(lines.iter().all(|line| text.contains(line)), "{text}");
    };
    check(Standin::new(), 0, &["ms a token", "44 passed, 0 failed"]);
    let broken = Standin::with_broken_kernel("add.cu", "+ b[i]", "+ 1.05f * b[i]");
    let failures = [
        "FAILED   self-test",
        "FAILED   healthy",
        "FAILED   --inject",
    ];
    check(broken, 1, &failures);
}

#[test]
#[ignore = "needs tools/setup/cuda"]
fn replays_large_products_run_on_the_gpu() {
    let (standin, folder) = (Standin::new(), TempDir::new().unwrap());
    let ids = Vec::from_iter((0..80).map(|i| (3 + i).to_string())).join(",");
    let trace = folder.path().display();
    let record = format!(
        "--model seeded:tiny-llama,d_model=512,d_ff=1024,blocks=1 --input-ids {ids} \
         --max-new-tokens 1 --inject gate-up-swapped --device cpu --save-trace {trace}"
    );
    let on_cpu = report(&difftest(&record).output().unwrap(), "diverged");
    let on_gpu = report(
        &run(&standin, &format!("--trace {trace} --device cuda"), &[]),
        "diverged",
    );
    let notes = on_gpu["notes"].to_string();
    assert!(
        notes.contains("on the GPU in f32") && !notes.contains("left the GPU"),
        "{notes}"
    );
    assert!(!on_cpu["notes"].to_string().contains("GPU"));
    for key in ["checkpoint", "cause"] {
        assert_eq!(on_gpu["findings"][0][key], on_cpu["findings"][0][key]);
    }
}
