//! Models from the Hugging Face hub, by way of the user's cache.
//!
//! The `hf-hub` crate (1.0) cannot keep what docs/models.md promises. Over HTTP it starts a broken
//! download anew, and caches whatever a GET returns without checking its status, size or hash. It
//! also waits only ten seconds for another process's download.

mod cache;
mod client;
mod download;
#[cfg(test)]
mod mock;
mod names;
mod settings;
#[cfg(test)]
mod tests;

use anyhow::{Context, Result, bail, ensure};

use super::files::{
    self, CONFIG, CONVERT, GENERATION_CONFIG, INDEX, TOKENIZER, TOKENIZER_CONFIG, WEIGHTS,
};
use super::wanted::Wanted;
use crate::support::text::escape;
use cache::Repo;
pub use cache::Snapshot;
use client::{ATTEMPTS, Client, Lookup};
pub use names::is_id;
use names::{is_commit, is_name};
pub use settings::Hub;

/// The files that a model may lack.
const OPTIONAL: [&str; 3] = [TOKENIZER, TOKENIZER_CONFIG, GENERATION_CONFIG];

impl Hub {
    /// The folder that holds the model, after downloading what the cache lacks.
    pub fn fetch(&self, id: &str, revision: &str) -> Result<Snapshot> {
        ensure!(
            revision.split('/').all(is_name),
            "the revision {revision:?} is not a branch, a tag or a commit"
        );
        let repo = Repo::new(&self.cache, id);
        let cached = repo
            .find(revision)
            .filter(|own| own.has_weights(&self.wanted_of(own)));
        match cached {
            Some(snapshot) if self.offline || OPTIONAL.iter().all(|file| snapshot.knows(file)) => {
                Ok(snapshot)
            }
            // The cached weights are of use without the rest, so a hub that is down is asked once.
            Some(snapshot) => {
                if let Err(error) = self.download(&repo, id, &snapshot.commit, 1) {
                    let lacking =
                        Vec::from_iter(OPTIONAL.into_iter().filter(|file| !snapshot.knows(file)));
                    let warning = format!(
                        "using the cached {id} without {}: {error:#}",
                        lacking.join(", ")
                    );
                    eprintln!("warning: {}", escape(&warning));
                }
                Ok(snapshot)
            }
            None if self.offline => bail!(
                "{id} at {revision} is not complete in the cache {:?}, and offline mode is on: \
                 unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE, or name a model's folder",
                self.cache
            ),
            None => (self.download(&repo, id, revision, ATTEMPTS))
                .with_context(|| format!("cannot download {id}")),
        }
    }

    fn wanted_of(&self, snapshot: &Snapshot) -> Wanted {
        match self.reference.needs_transformers(&snapshot.folder) {
            Ok(false) => self.wanted.clone(),
            _ => Wanted::default(),
        }
    }

    fn download(&self, repo: &Repo, id: &str, revision: &str, attempts: u32) -> Result<Snapshot> {
        let client = Client::new(self, id, attempts)?;
        let commit = if is_commit(revision) {
            revision.to_owned()
        } else {
            match client.describe(revision, CONFIG)? {
                Lookup::Found(config) => config.commit,
                Lookup::Absent { answer, .. } => bail!(not_found(revision, &answer)),
            }
        };
        // Every file comes from that commit, even if the branch moves meanwhile.
        let snapshot = repo.snapshot(&commit);
        let get = |file: &str| -> Result<bool> {
            if !snapshot.has(file) {
                match client.describe(&commit, file)? {
                    Lookup::Found(remote) => {
                        download::blob(&client, repo, &remote)?;
                        snapshot.link(file, &remote.etag)?;
                    }
                    Lookup::Absent { answer, .. } if file == CONFIG => {
                        bail!(not_found(revision, &answer))
                    }
                    Lookup::Absent {
                        is_certain: true, ..
                    } => snapshot.note_absent(file)?,
                    Lookup::Absent { .. } => {}
                }
            }
            Ok(snapshot.has(file))
        };

        get(CONFIG)?;
        // Refuse a model that cannot be run before fetching gigabytes of it.
        if !self.reference.needs_transformers(&snapshot.folder)? {
            files::read_config(&snapshot.folder)?;
        }
        let wanted = self.wanted_of(&snapshot);
        if !snapshot.has_weights(&wanted) && !get(WEIGHTS)? {
            ensure!(
                get(INDEX)?,
                "it has neither {WEIGHTS} nor {INDEX}: {CONVERT}"
            );
            for shard in files::weight_files(&snapshot.folder, &wanted)? {
                ensure!(
                    get(&shard)?,
                    "its {INDEX} names {shard:?}, which the hub does not have"
                );
            }
        }
        for file in OPTIONAL.into_iter().filter(|file| !snapshot.knows(file)) {
            get(file)?;
        }
        // Last, so that a branch never leads from a usable snapshot to a partial one.
        if revision != commit {
            repo.set_ref(revision, &commit)?;
        }
        Ok(snapshot)
    }
}

fn not_found(revision: &str, answer: &str) -> String {
    format!(
        "the hub has no such model with a {CONFIG} at revision {revision} ({answer}): check the \
         spelling, or set HF_TOKEN if it is private"
    )
}
