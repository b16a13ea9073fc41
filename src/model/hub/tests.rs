use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use tempfile::TempDir;

use super::mock::{COMMIT, Fault, Mock, sha256};
use super::*;
use crate::model::Model;
use crate::model::fixtures::{assert_mentions, files, seeded, sharded};

const ID: &str = "owner/t5";

struct Setup {
    mock: Mock,
    home: TempDir,
}

impl Setup {
    fn new() -> Self {
        Self::serving(files(&seeded("tiny")))
    }

    fn serving(files: BTreeMap<String, Vec<u8>>) -> Self {
        let (mock, home) = (Mock::new(files), TempDir::new().unwrap());
        Self { mock, home }
    }

    fn fetch_with(&self, revision: &str, variables: &[(&str, &str)]) -> Result<Snapshot> {
        let home = self.home.path().to_str().unwrap();
        let own = [("HF_HOME", home), ("HF_ENDPOINT", &self.mock.endpoint)];
        hub(&[variables, &own].concat()).fetch(ID, revision)
    }

    fn fetch(&self) -> Result<Snapshot> {
        self.fetch_with("main", &[])
    }

    fn repo(&self) -> PathBuf {
        self.home.path().join("hub/models--owner--t5")
    }

    fn weights(&self) -> Vec<u8> {
        self.mock.state().files[WEIGHTS].clone()
    }

    fn blob(&self, suffix: &str) -> PathBuf {
        (self.repo().join("blobs")).join(sha256(&self.weights()) + suffix)
    }

    fn inject(&self, faults: &[Fault]) {
        self.mock.state().faults.extend(faults);
    }

    fn assert_fetches(&self) {
        let snapshot = self.fetch().unwrap();
        for (name, bytes) in &self.mock.state().files {
            assert!(
                fs::read(snapshot.folder.join(name)).unwrap() == *bytes,
                "{name}"
            );
        }
    }
}

fn hub(variables: &[(&str, &str)]) -> Hub {
    let variable = |name: &str| Some(variables.iter().find(|pair| pair.0 == name)?.1.to_owned());
    Hub {
        backoff: Duration::from_millis(1),
        ..Hub::new(variable).unwrap()
    }
}

#[test]
fn fills_the_standard_layout_and_then_needs_no_network() {
    let setup = Setup::new();
    setup.assert_fetches();
    let repo = setup.repo();
    assert_eq!(fs::read_to_string(repo.join("refs/main")).unwrap(), COMMIT);
    let link = repo.join("snapshots").join(COMMIT).join(WEIGHTS);
    assert_eq!(
        link.canonicalize().unwrap(),
        setup.blob("").canonicalize().unwrap()
    );

    setup.mock.state().seen.clear();
    for revision in ["main", COMMIT] {
        assert_eq!(setup.fetch_with(revision, &[]).unwrap().commit, COMMIT);
    }
    assert!(setup.mock.state().seen.is_empty());
}

#[test]
fn downloads_every_shard_and_replaces_a_deleted_blob() {
    let setup = Setup::serving(sharded(&seeded("tiny")));
    setup.assert_fetches();
    let shard = setup.fetch().unwrap().folder.join("part-1.safetensors");
    fs::remove_file(shard.canonicalize().unwrap()).unwrap();
    setup.assert_fetches();
    assert_eq!(setup.mock.offsets(), [0; 3]);
}

#[test]
fn with_some_layers_only_their_shards_are_downloaded() {
    let mut files = sharded(&seeded("tiny"));
    let map = |own: &str| {
        format!(
            r#"{{"weight_map": {{"shared.weight": "absent", "encoder.block.0.x": "absent", "encoder.block.1.x": "{own}"}}}}"#
        )
    };
    files.insert(INDEX.to_owned(), map("part-1.safetensors").into());
    let setup = Setup::serving(files);
    let home = setup.home.path().to_str().unwrap();
    let mut hub = hub(&[("HF_HOME", home), ("HF_ENDPOINT", &setup.mock.endpoint)]);
    hub.wanted.layers = "1".parse().ok();
    let snapshot = hub.fetch(ID, "main").unwrap();
    assert!(snapshot.has("part-1.safetensors") && !snapshot.has("part-0.safetensors"));
    assert_mentions(setup.fetch(), &["absent"]);
}

#[test]
fn a_branch_is_resolved_once() {
    let setup = Setup::new();
    setup.fetch_with("refs/pr/1", &[]).unwrap();
    let seen = setup.mock.state().seen.clone();
    assert_eq!(seen[0].path, "/owner/t5/resolve/refs%2Fpr%2F1/config.json");
    assert!(seen[1..].iter().all(|seen| !seen.path.contains("refs")));
    assert!(setup.repo().join("refs/refs/pr/1").is_file());
    assert_mentions(setup.fetch_with("../x", &[]), &["revision"]);
}

#[test]
fn offline_mode_uses_only_the_cache() {
    let setup = Setup::new();
    let offline = || setup.fetch_with("main", &[("HF_HUB_OFFLINE", "True")]);
    assert_mentions(offline(), &[ID, "HF_HUB_OFFLINE"]);
    assert!(setup.mock.state().seen.is_empty());
    setup.assert_fetches();
    offline().unwrap();
}

#[test]
fn cached_weights_get_their_tokenizer_when_the_hub_answers() {
    let setup = Setup::new();
    setup
        .mock
        .state()
        .files
        .insert(TOKENIZER.into(), b"{}".into());
    fs::remove_file(setup.fetch().unwrap().folder.join(TOKENIZER)).unwrap();
    setup.mock.state().refusal = Some(503);
    assert!(!setup.fetch().unwrap().has(TOKENIZER));
    setup.mock.state().refusal = None;
    setup.assert_fetches();
}

#[test]
fn the_token_goes_to_the_hub_alone() {
    for (variables, expected) in [
        (
            &[("HF_TOKEN", "set"), ("HUGGING_FACE_HUB_TOKEN", "old")][..],
            Some("Bearer set"),
        ),
        (&[("HUGGING_FACE_HUB_TOKEN", "old")], Some("Bearer old")),
        (&[], Some("Bearer saved")),
        (
            &[("HF_TOKEN", "set"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")],
            None,
        ),
        (&[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "true")], None),
    ] {
        let setup = Setup::new();
        fs::write(setup.home.path().join("token"), "saved\n").unwrap();
        setup.fetch_with("main", variables).unwrap();
        assert_eq!(setup.mock.offsets(), [0]);
        for seen in &setup.mock.state().seen {
            assert_eq!(
                seen.authorization.as_deref(),
                expected.filter(|_| !seen.at_store)
            );
        }
    }
}

#[test]
fn refusals_name_a_remedy_and_never_the_token() {
    let setup = Setup::new();
    for (status, token, remedy) in [
        (401, "", "set HF_TOKEN"),
        (401, "secret", "is valid"),
        (403, "secret", "terms"),
        (404, "secret", "spelling"),
        (503, "secret", "later"),
    ] {
        setup.mock.state().refusal = Some(status);
        let result = setup.fetch_with("main", &[("HF_TOKEN", token)]);
        assert!(
            !assert_mentions(result, &[ID, &status.to_string(), "Ask the owner", remedy])
                .contains("secret")
        );
    }
    let result = setup.fetch_with("main", &[("HF_TOKEN", "secret\nsecret")]);
    assert!(!assert_mentions(result, &["HF_TOKEN"]).contains("secret"));
}

#[test]
fn a_silent_server_is_given_up_on() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", silent.local_addr().unwrap());
    let variables = [
        ("HF_ENDPOINT", &*endpoint),
        ("HF_HUB_DOWNLOAD_TIMEOUT", "1"),
    ];
    let result = Setup::new().fetch_with("main", &variables);
    assert_mentions(result, &["cannot reach 127.0.0.1", "network"]);
}

#[test]
fn a_broken_or_stalled_download_resumes() {
    let setup = Setup::new();
    setup.inject(&[Fault::CutAfter(1000), Fault::Stall, Fault::CutAfter(500)]);
    setup
        .fetch_with("main", &[("HF_HUB_DOWNLOAD_TIMEOUT", "2")])
        .unwrap();
    assert_eq!(setup.mock.offsets(), [0, 1000, 1000, 1500]);
    setup.assert_fetches();
}

#[test]
fn the_next_run_resumes_where_one_gave_up() {
    let setup = Setup::new();
    setup.inject(&[1000, 0, 0, 0, 0, 0].map(Fault::CutAfter));
    assert_mentions(setup.fetch(), &[WEIGHTS, "byte 1000", "run again"]);
    assert!(!setup.blob("").exists() && !setup.repo().join("refs/main").exists());
    setup.assert_fetches();
    assert_eq!(
        setup.mock.offsets(),
        [0, 1000, 1000, 1000, 1000, 1000, 1000]
    );
}

#[test]
fn a_server_without_ranges_starts_over() {
    let setup = Setup::new();
    setup.inject(&[Fault::CutAfter(1000), Fault::IgnoreRange]);
    setup.assert_fetches();
    assert_eq!(setup.mock.offsets(), [0, 1000]);
}

#[test]
fn a_damaged_leftover_is_replaced() {
    for (length, offsets) in [(1000, &[1000, 0][..]), (1 << 20, &[0])] {
        let setup = Setup::new();
        cache::create(&setup.blob(".incomplete"), |path| {
            fs::write(path, vec![7; length])
        })
        .unwrap();
        setup.assert_fetches();
        assert_eq!(setup.mock.offsets(), offsets);
    }
}

#[test]
fn a_corrupt_download_is_not_kept() {
    let setup = Setup::new();
    setup.inject(&[Fault::FlipBit]);
    assert_mentions(setup.fetch(), &[WEIGHTS, "SHA-256"]);
    assert!(!setup.blob("").exists() && !setup.blob(".incomplete").exists());
    setup.assert_fetches();
}

#[test]
fn runs_at_the_same_time_share_one_download() {
    let setup = Setup::new();
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| setup.assert_fetches());
        }
    });
    assert_eq!(setup.mock.offsets(), [0]);
}

#[test]
fn a_stuck_holder_of_the_lock_is_given_up_on() {
    let setup = Setup::new();
    let repo = Repo::new(&setup.home.path().join("hub"), ID);
    let lock = repo.lock_file(&sha256(&setup.weights())).unwrap();
    lock.lock().unwrap();
    let result = setup.fetch_with("main", &[("HF_HUB_DOWNLOAD_TIMEOUT", "1")]);
    assert_mentions(result, &["another process", WEIGHTS]);
}

#[test]
fn an_unusable_model_is_refused_before_its_weights() {
    let setup = Setup::new();
    setup
        .mock
        .state()
        .files
        .insert(CONFIG.into(), br#"{"model_type": "bert"}"#.into());
    assert_mentions(setup.fetch(), &["model_type", "bert"]);
    assert!(setup.mock.offsets().is_empty());

    let setup = Setup::new();
    setup.mock.state().files.remove(WEIGHTS);
    assert_mentions(setup.fetch(), &[WEIGHTS, "save_pretrained"]);
}

#[test]
fn an_etag_cannot_lead_out_of_the_cache() {
    let setup = Setup::new();
    setup.mock.state().etag = Some("../../outside".into());
    assert_mentions(setup.fetch(), &["no valid etag"]);
}

#[test]
fn a_redirect_may_not_leave_tls() {
    let from = "https://hub.test/a/b".parse().unwrap();
    let to = |location| client::redirect(&from, location).map(|uri| uri.to_string());
    assert_eq!(to("/c?d").unwrap(), "https://hub.test/c?d");
    assert_eq!(to("//store.test/c").unwrap(), "https://store.test/c");
    assert_mentions(to("http://hub.test/c"), &["unencrypted"]);
}

#[test]
fn the_most_specific_variable_places_the_cache() {
    let variables = [
        ("HF_HUB_CACHE", "/a"),
        ("HF_HOME", "/b"),
        ("XDG_CACHE_HOME", "/c"),
    ];
    for (first, cache) in ["/a", "/b/hub", "/c/huggingface/hub"].iter().enumerate() {
        assert_eq!(hub(&variables[first..]).cache, Path::new(cache));
    }
}

#[test]
fn variables_in_a_path_are_expanded() {
    let setup = Setup::new();
    let scratch = setup.home.path().to_str().unwrap();
    let variables = [
        ("HF_HOME", "$SCRATCH/${WHO}/$UNSET"),
        ("SCRATCH", scratch),
        ("WHO", "a"),
    ];
    let snapshot = setup.fetch_with("main", &variables).unwrap();
    assert!(
        snapshot
            .folder
            .starts_with(setup.home.path().join("a/$UNSET/hub"))
    );
}

#[test]
fn a_busy_hub_is_asked_again() {
    for method in ["HEAD", "GET"] {
        let setup = Setup::new();
        let refusals = [500, 429, 502, 503].map(|status| (method, status, ""));
        setup.mock.state().refusals.extend(refusals);
        setup.assert_fetches();
        assert!(setup.mock.state().refusals.is_empty());
    }
}

#[test]
fn retry_after_is_obeyed_unless_it_is_too_long() {
    let setup = Setup::new();
    setup
        .mock
        .state()
        .refusals
        .push_back(("GET", 429, "retry-after: 86400\r\n"));
    assert_mentions(setup.fetch(), &["429", "later"]);
    setup
        .mock
        .state()
        .refusals
        .push_back(("GET", 429, "retry-after: 1\r\n"));
    let start = Instant::now();
    setup.assert_fetches();
    assert!(start.elapsed() >= Duration::from_secs(1));
}

#[test]
fn pythons_download_is_waited_for_while_it_grows() {
    let setup = Setup::new();
    let repo = Repo::new(&setup.home.path().join("hub"), ID);
    let lock = repo.lock_file(&sha256(&setup.weights())).unwrap();
    lock.lock().unwrap();
    let (partial, weights) = (setup.blob(".0a1b2c3d.incomplete"), setup.weights());
    let mut file = cache::create(&partial, cache::append).unwrap();
    thread::scope(|scope| {
        let fetch = scope.spawn(|| setup.fetch_with("main", &[("HF_HUB_DOWNLOAD_TIMEOUT", "1")]));
        // For longer than a download that stands still is waited for.
        for part in weights.chunks(weights.len() / 40) {
            file.write_all(part).unwrap();
            thread::sleep(Duration::from_millis(200));
        }
        fs::rename(&partial, setup.blob("")).unwrap();
        drop(lock);
        fetch.join().unwrap().unwrap();
    });
    assert!(setup.mock.offsets().is_empty());
}

#[test]
fn only_the_hubs_own_404_is_remembered() {
    let setup = Setup::new();
    setup.mock.state().is_proxy = true;
    setup.assert_fetches();
    assert!(!setup.repo().join(".no_exist").exists());
    setup.mock.state().is_proxy = false;
    setup.assert_fetches();
    assert!(
        setup
            .repo()
            .join(".no_exist")
            .join(COMMIT)
            .join(GENERATION_CONFIG)
            .exists()
    );
}

#[test]
fn a_file_of_unknown_length_is_fetched() {
    let setup = Setup::new();
    setup.mock.state().hides_length = true;
    setup.assert_fetches();
}

#[test]
fn the_generation_config_is_fetched_and_a_cache_without_it_still_opens() {
    let setup = Setup::new();
    setup
        .mock
        .state()
        .files
        .insert(GENERATION_CONFIG.into(), b"{}".into());
    setup.assert_fetches();
    fs::remove_file(setup.fetch().unwrap().folder.join(GENERATION_CONFIG)).unwrap();
    setup.mock.state().seen.clear();
    setup.mock.state().refusal = Some(503);
    for (offline, requests) in [("1", 0), ("0", 1)] {
        let snapshot = setup
            .fetch_with("main", &[("HF_HUB_OFFLINE", offline)])
            .unwrap();
        assert!(snapshot.has_weights(&Default::default()) && !snapshot.has(GENERATION_CONFIG));
        assert_eq!(setup.mock.state().seen.len(), requests);
    }
    setup.mock.state().refusal = None;
    setup.assert_fetches();
}

#[test]
fn paths_are_not_ids() {
    for id in [
        "t5-small",
        "google/flan-t5-small",
        "google/t5-v1_1-base",
        "a/b.c",
    ] {
        assert!(is_id(id), "{id}");
    }
    for path in [
        "", "./t5", "../t5", "/t5", "~/t5", "t5/", "a/b/c", "my t5", "a\\b", "a--b",
    ] {
        assert!(!is_id(path), "{path}");
    }
}

#[test]
#[ignore = "downloads 300 MB from the hub"]
fn downloads_a_real_model_into_an_empty_cache() {
    let cache = TempDir::new().unwrap();
    let hub = Hub::new(|name| match name {
        "HF_HUB_CACHE" => cache.path().to_str().map(str::to_owned),
        _ => env::var(name).ok(),
    });
    let snapshot = hub.unwrap().fetch("google/flan-t5-small", "main").unwrap();
    let model = Model::open(snapshot.folder.to_str().unwrap(), None).unwrap();
    assert_eq!(
        (model.config.sizes.heads, model.config.head.scale != 1.0),
        (6, false)
    );
    assert!(model.tokenizer.is_some());
}
