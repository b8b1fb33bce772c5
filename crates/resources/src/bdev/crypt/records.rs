//! What is remembered of each plain disk, in `crypt.json` in the state directory.
//!
//! A plain disk has no header, so this stands in for one. A record outlives its bdev, since the
//! disk does.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};
use sha2::{Digest, Sha256};

use super::sample::{Sample, hex};
use durable_file::Staged;
use engine::StateError;
use engine::topology::Problem;

const FILE: &str = "crypt.json";
const LOCK: &str = "crypt.lock";
const VERSION: u64 = 1;

/// This is twice as many as a topology has resources. Those that were started longest ago go.
const MOST_RECORDS: usize = 8192;

/// All that decides a plain disk's ciphertext, apart from the key.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(super) struct Settings {
    pub(super) cipher: String,
    pub(super) sector_size: u32,
    pub(super) iv_offset: u64,
    pub(super) iv_large_sectors: bool,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(super) struct Record {
    /// It is random, so it is also the salt of the key check.
    pub(super) id: String,
    /// Tells the bdev that last started from one that it has replaced, which stops later.
    pub(super) run: String,
    pub(super) name: String,
    pub(super) place: String,
    pub(super) key_check: String,
    pub(super) settings: Settings,
    pub(super) discard: bool,
    /// Whether the sample was taken as the bdev stopped. If not, a guest may have changed it all.
    pub(super) is_closed: bool,
    pub(super) sample: Sample,
}

pub(super) fn key_check(salt: &str, key: &[u8]) -> String {
    hex(&Sha256::new().chain_update(salt).chain_update(key).finalize())
}

impl Record {
    pub(super) fn has_key(&self, key: &[u8]) -> bool {
        key_check(&self.id, key) == self.key_check
    }
}

#[derive(Clone)]
pub(super) struct Records {
    path: PathBuf,
}

fn checksum(disks: &Json) -> String {
    hex(&Sha256::digest(disks.to_string()))
}

fn encode(records: &[Record]) -> Json {
    let disks = json!(records);
    json!({ "version": VERSION, "checksum": checksum(&disks), "disks": disks })
}

impl Records {
    pub(super) fn in_folder(state_dir: &Path) -> Self {
        Self { path: state_dir.join(FILE) }
    }

    /// Keeps out other threads, and in an upgrade the other daemon. Where there is no lock file
    /// and none can be made, nothing can be written either.
    fn lock(&self, creates: bool) -> Option<File> {
        let mut options = File::options();
        options.write(true).create(creates);
        options.open(self.path.with_file_name(LOCK)).ok().filter(|file| file.lock().is_ok())
    }

    pub(super) fn load(&self) -> Result<Vec<Record>, Problem> {
        let _lock = self.lock(false);
        self.read().map_err(Problem::from_error)
    }

    pub(super) fn edit(&self, edit: impl FnOnce(&mut Vec<Record>)) -> Result<(), Problem> {
        let _lock = self.lock(true);
        let before = self.read().map_err(Problem::from_error)?;
        let mut after = before.clone();
        edit(&mut after);
        after.drain(..after.len().saturating_sub(MOST_RECORDS));
        if after == before {
            return Ok(());
        }
        let staged = Staged::write(&self.path, format!("{:#}\n", encode(&after)).as_bytes());
        staged
            .and_then(Staged::commit)
            .map_err(|error| Problem::from_error(StateError::from(error)))
    }

    fn read(&self) -> Result<Vec<Record>, StateError> {
        let damaged = |why: &dyn ToString| StateError::Damaged(self.path.clone(), why.to_string());
        let stored: Json = match fs::read(&self.path) {
            Ok(bytes) => serde_json::from_slice(&bytes).map_err(|error| damaged(&error))?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            Err(error) => return Err(StateError::Io("read", self.path.clone(), error)),
        };
        match stored["version"].as_u64() {
            Some(newer) if newer > VERSION => Err(StateError::Newer(self.path.clone(), newer)),
            _ if stored["checksum"] != checksum(&stored["disks"]) => {
                Err(damaged(&"its checksum is wrong"))
            }
            _ => Vec::deserialize(&stored["disks"]).map_err(|error| damaged(&error)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOLDEN: &str = include_str!("records-v1.json");

    #[test]
    fn version_1_is_read_and_written_as_it_was_and_damage_is_noticed() {
        let dir = tempfile::tempdir().unwrap();
        let load = |text: &str| {
            fs::write(dir.path().join(FILE), text).unwrap();
            Records::in_folder(dir.path()).load()
        };
        let records = load(GOLDEN).unwrap();
        let key: Vec<_> = (0..64).collect();
        assert!(records[0].has_key(&key) && !records[0].has_key(&key[..32]));
        assert_eq!(format!("{:#}\n", encode(&records)), GOLDEN);
        let damaged = load(&GOLDEN.replace("disk.raw", "disk.rav")).unwrap_err();
        assert!(damaged.message.contains("checksum"), "{damaged}");
    }
}
