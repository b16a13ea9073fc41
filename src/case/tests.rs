use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::TempDir;

use super::*;
use crate::support::limits;

fn parse(text: &str) -> Case {
    Case::parse(text, Path::new("cases")).unwrap()
}

#[track_caller]
fn assert_refused(text: &str, words: &str) {
    let message = format!("{:#}", Case::parse(text, Path::new("")).unwrap_err());
    assert!(message.contains(words), "no {words:?} in: {message}");
}

fn texts(prompts: &[&str]) -> Option<Prompts> {
    Some(Prompts::Texts(prompts.iter().map(|&p| p.into()).collect()))
}

#[test]
fn reads_every_key() {
    let case = parse(
        "{model: org/name, revision: 0012, prompts: [Name a river.], max-new-tokens: 3, \
          ignore_eos: yes, padding: Right, TP: '4', dtype: BF16, device: CPU, transport: threads, \
          inject: head-order, require: [a.*, b], timeout: 1.5, trace: t, expect: diverged, \
          skip: slow, capture_tokens: 64, capture-mib: 8, keep_compiled: on, \
          activations: fp8-token, kv-cache: q8_0, layers: [0-3, 9], effort: 4}",
    );
    let expected = Case {
        reference: None,
        trust_remote_code: false,
        layers: "0-3,9".parse().ok(),
        effort: Some(4),
        model: Some("org/name".into()),
        revision: Some("0012".into()),
        prompts: texts(&["Name a river."]),
        max_new_tokens: Some(3),
        ignore_eos: Some(true),
        padding: Some(crate::engine::Padding::Right),
        tp: Some(4),
        dtype: Some(Precision::Bf16),
        activations: Some("fp8-token".into()),
        kv_cache: Some("q8_0".into()),
        device: Some(Device::Cpu),
        transport: Some(Transport::Threads),
        inject: vec!["head-order".into()],
        require: vec!["a.*".into(), "b".into()],
        timeout: Some(Duration::from_millis(1500)),
        trace: Some("cases/t".into()),
        save_trace: None,
        launcher: None,
        command: None,
        capture_tokens: Some(64),
        capture_mib: Some(8),
        keep_compiled: Some(true),
        expect: Some(Verdict::Diverged),
        skip: Some("slow".into()),
    };
    assert_eq!(case, expected);
    assert_eq!(parse("---\nmodel:\ntp: null\n---\n"), Case::default());
}

#[test]
fn prompts_stay_as_typed() {
    assert_eq!(parse("prompt: 1.10").prompts, texts(&["1.10"]));
    assert_eq!(
        parse("prompts: [0x1F, 1e3, True, ~, a:b?]").prompts,
        texts(&["0x1F", "1e3", "True", "~", "a:b?"])
    );
    let brackets = "[{".repeat(5000);
    assert_eq!(
        parse(&format!("prompt: '{brackets}'")).prompts,
        texts(&[&brackets])
    );
    assert_eq!(
        parse("prompts: [007, no, null, '', &a ' é ', *a]").prompts,
        texts(&["007", "no", "null", "", " é ", " é "])
    );
}

#[test]
fn a_prompt_keeps_characters_that_yaml_forbids_or_breaks_lines_at() {
    let prompt = "a\x1b\x0c\u{85}\u{2028}\u{ffff}🦀b";
    for text in [format!("prompt: {prompt}"), format!("prompt: '{prompt}'")] {
        assert_eq!(parse(&text).prompts, texts(&[prompt]));
    }
    assert_eq!(parse("prompt: \u{10001b}").prompts, texts(&["\u{10001b}"]));
}

#[test]
fn a_case_in_json_may_escape_an_emoji() {
    let json = r#"{"prompts": ["\ud83e\uDD80", "\\ud83e\\udd80", 1.10]}"#;
    assert_eq!(parse(json).prompts, texts(&["🦀", r"\ud83e\udd80", "1.10"]));
}

#[test]
fn skip_is_a_reason_or_a_switch() {
    for value in ["false", "No", "0", "off", "'false'", "null"] {
        assert_eq!(parse(&format!("skip: {value}")).skip, None, "{value}");
    }
    for value in ["true", "1", "no GPU"] {
        assert_eq!(parse(&format!("skip: {value}")).skip.unwrap(), value);
    }
}

#[test]
fn token_ids_are_one_row_or_several() {
    let tokens = |rows: &[&[u32]]| Some(Prompts::Tokens(rows.iter().map(|&r| r.into()).collect()));
    for text in ["input_ids: [1, 2]", "input_ids: 1,2", "input_ids: [[1, 2]]"] {
        assert_eq!(parse(text).prompts, tokens(&[&[1, 2]]));
    }
    for text in ["input_ids: [[1, 2], [3]]", "input_ids:\n- 1,2\n- 3"] {
        assert_eq!(parse(text).prompts, tokens(&[&[1, 2], &[3]]));
    }
}

#[test]
fn files_load_however_they_were_saved() {
    let folder = TempDir::new().unwrap();
    let model = folder.path().join("modèle");
    fs::create_dir(&model).unwrap();
    let clean = "model: modèle\nprompt: |-\n  Où\n  ça ?\ndtype: bfloat16\n";
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let wide: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [clean.as_bytes(), windows.as_bytes(), &wide] {
        let path = folder.path().join("café.yaml");
        fs::write(&path, bytes).unwrap();
        let case = Case::load(&path).unwrap();
        assert_eq!(case.model.as_deref(), model.to_str());
        assert_eq!(case.prompts, texts(&["Où\nça ?"]));
    }
}

#[test]
fn mistakes_are_named_with_their_line_and_remedy() {
    for (text, words) in [
        (
            "tp: 2\nmodle: x",
            "line 2: unknown key \"modle\": did you mean model?",
        ),
        ("max_tokens: 2", "did you mean max_new_tokens?"),
        ("tensor_parallel: 2", "did you mean tp?"),
        ("zzz: 2", "the keys are model, revision"),
        ("save_trace: x", "pass --save-trace"),
        ("ignore-eos: no\nignore_eos: yes", "set already on line 1"),
        ("prompt: a\nprompts: b", "set already"),
        ("prompt: a\ninput_ids: [1]", "keep one"),
        ("prompt: to German: hi", "quotes"),
        ("prompts:\n- to German: hi", "quotes"),
        ("prompts:\n- a\n-\n", "blank"),
        ("tp:\u{a0}2\ndtype: f16", "no-break"),
        ("prompts: []", "empty"),
        ("input_ids: [1, -2]", "\"-2\" is no token id"),
        ("tp: 0", "line 1: tp: use a whole number"),
        ("tp: 99999999999999999999999", "limit"),
        ("tp: [2]", "one value"),
        ("timeout: NaN", "seconds"),
        ("dtype: int8", "bf16"),
        ("expect: pass", "consistent"),
        ("# nothing", "no settings"),
        ("tp: 1\n---\ntp: 2", "second document"),
        ("tp: 1\rdtype: x", "line 2: dtype"),
        ("[tp]: 1", "a key is"),
        ("tp: 2\ntrace:", "line 2: trace: it has no value"),
        ("command: null", "line 1: command: it has no value"),
        ("trace: ''", "empty"),
        ("command: []", "empty"),
        ("prompt: !help me", "quotes"),
        ("---\n---\n# a\ntp: 1\n\ndtype: x", "line 6: dtype"),
    ] {
        assert_refused(text, words);
    }
}

#[test]
fn bombs_are_refused() {
    for opening in ["[", "{a: ", "- ", "? "] {
        assert_refused(&opening.repeat(500_000), "deeper than the limit");
    }
    let chain = |width: usize, levels: usize| {
        let level = |n| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(width));
        "a0: &a0 x\n".to_owned() + &(1..levels).map(level).collect::<String>()
    };
    assert_refused(&chain(10, 12), "aliases expand");
    assert_refused(&chain(1, 100), "deeper than the limit");
    assert_refused("a: &a [*a]", "deeper than the limit");
    assert_refused(&"[']', ".repeat(500_000), "deeper than the limit");
    let long = format!("a: &a {}\nb: [{}]", "x".repeat(1 << 20), "*a,".repeat(9));
    assert_refused(&long, "aliases expand");

    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(limits::CASE_BYTES + 1).unwrap();
    let error = Case::load(file.path()).unwrap_err();
    assert!(format!("{error:#}").contains("over the limit"));
}

#[test]
fn flags_win() {
    let file = parse("{model: a, revision: r, tp: 4, prompt: p, inject: [x, y], require: z}");
    let flags = parse("{model: b, input_ids: [1], inject: w}");
    assert_eq!(
        flags.or(file.clone()),
        parse("{model: b, tp: 4, input_ids: [1], inject: w, require: z}")
    );
    assert_eq!(parse("model: a").or(file.clone()), file);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::with_cases(2000)
    })]

    #[test]
    fn any_quoted_prompt_survives(prompt: String) {
        let case = parse(&format!("prompt: {}", serde_json::json!(prompt)));
        prop_assert_eq!(case.prompts, texts(&[&prompt]));
    }

    #[test]
    fn any_jumble_is_a_case_or_a_message(
        text in r#"(prompts|tp|input_ids|: |- |\n| |[\[\]{},"'|>#?!%\\]|&a|\*a|1|é|---){0,16}"#,
    ) {
        if let Err(error) = Case::parse(&text, Path::new("")) {
            let message = format!("{error:#}");
            prop_assert!(["line ", "no settings", "a key is", "second document"].iter().any(|words| message.contains(words)), "{message}");
        }
    }
}
