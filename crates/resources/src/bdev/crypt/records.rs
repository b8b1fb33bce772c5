//! What is remembered of each plain disk, in `crypt.json` in the state directory.
//!
//! A plain disk has no header, so this stands in for one. A record outlives its bdev, since the
//! disk does.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};
use sha2::{Digest, Sha256};

use super::sample::{Sample, hex};
use crate::Context;
use durable_file::Staged;
use engine::StateError;
use engine::topology::Problem;

const FILE: &str = "crypt.json";
const LOCK: &str = "crypt.lock";
const VERSION: u64 = 1;

/// The version and the checksum lie within this many bytes.
const HEAD_BYTES: usize = 128;

/// Twice as many records are kept as a topology has resources. The oldest are dropped first.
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
    /// A random id, which is also the salt of the key check.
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

/// A record with its text, so that saving one record does not encode all the others again.
#[derive(Debug)]
pub(super) struct Entry {
    record: Record,
    compact: String,
    indented: String,
}

impl Entry {
    pub(super) fn new(record: Record) -> Arc<Self> {
        let json = json!(record);
        let indented = format!("\n{json:#}").replace('\n', "\n    ");
        Arc::new(Self { record, compact: json.to_string(), indented })
    }
}

impl Deref for Entry {
    type Target = Record;

    fn deref(&self) -> &Record {
        &self.record
    }
}

/// The file as this engine last read or wrote it. Its lock orders the engine's threads.
#[derive(Default)]
struct Cache(Mutex<Option<Contents>>);

struct Contents {
    /// The file's first bytes, which hold the checksum of the rest.
    head: Vec<u8>,
    len: u64,
    entries: Vec<Arc<Entry>>,
}

impl Contents {
    fn new(bytes: &[u8], entries: Vec<Arc<Entry>>) -> Self {
        Self { head: bytes[..bytes.len().min(HEAD_BYTES)].into(), len: bytes.len() as u64, entries }
    }
}

#[derive(Clone)]
pub(super) struct Records {
    path: PathBuf,
    cache: Arc<Cache>,
}

fn checksum(compact: &str) -> String {
    hex(&Sha256::digest(compact))
}

fn encode(entries: &[Arc<Entry>]) -> String {
    let join =
        |text: fn(&Entry) -> &str| Vec::from_iter(entries.iter().map(|it| text(it))).join(",");
    let (sum, disks) =
        (checksum(&format!("[{}]", join(|it| &it.compact))), join(|it| &it.indented));
    format!(
        "{{\n  \"version\": {VERSION},\n  \"checksum\": \"{sum}\",\n  \"disks\": [{disks}\n  ]\n}}\n"
    )
}

/// A failure of the state directory may pass, where damage does not.
fn problem(error: StateError) -> Problem {
    Problem { may_pass: matches!(error, StateError::Io(..)), ..Problem::from_error(error) }
}

impl Records {
    pub(super) fn of(cx: &Context) -> Self {
        Self { path: cx.state_dir.join(FILE), cache: cx.engine.shared() }
    }

    /// Keeps out the other daemon in an upgrade. Where there is no lock file and none can be made,
    /// nothing can be written either.
    fn lock_file(&self, creates: bool) -> Option<File> {
        let mut options = File::options();
        options.write(true).create(creates);
        options.open(self.path.with_file_name(LOCK)).ok().filter(|file| file.lock().is_ok())
    }

    pub(super) fn load(&self) -> Result<Vec<Arc<Entry>>, Problem> {
        let (mut cache, _lock) = (self.cache.0.lock(), self.lock_file(false));
        self.read(&mut cache).map_err(problem)
    }

    pub(super) fn edit(&self, edit: impl FnOnce(&mut Vec<Arc<Entry>>)) -> Result<(), Problem> {
        let (mut cache, _lock) = (self.cache.0.lock(), self.lock_file(true));
        let before = self.read(&mut cache).map_err(problem)?;
        let mut after = before.clone();
        edit(&mut after);
        after.drain(..after.len().saturating_sub(MOST_RECORDS));
        let is_same =
            |(a, b): (&Arc<Entry>, &Arc<Entry>)| Arc::ptr_eq(a, b) || a.record == b.record;
        if after.len() == before.len() && after.iter().zip(&before).all(is_same) {
            return Ok(());
        }
        let text = encode(&after);
        let saved = Staged::write(&self.path, text.as_bytes()).and_then(Staged::commit);
        saved.map_err(|error| problem(error.into()))?;
        *cache = Some(Contents::new(text.as_bytes(), after));
        Ok(())
    }

    /// Parses the file only if it is not the one in `cache`, as when another daemon has written it.
    fn read(&self, cache: &mut Option<Contents>) -> Result<Vec<Arc<Entry>>, StateError> {
        let failed = |error| StateError::Io("read", self.path.clone(), error);
        let mut file = match File::open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            opened => opened.map_err(failed)?,
        };
        let (mut bytes, len) = (Vec::new(), file.metadata().map_err(failed)?.len());
        (&file).take(HEAD_BYTES as u64).read_to_end(&mut bytes).map_err(failed)?;
        if let Some(known) = cache.as_ref().filter(|it| it.head == bytes && it.len == len) {
            return Ok(known.entries.clone());
        }
        file.read_to_end(&mut bytes).map_err(failed)?;
        let entries = self.parse(&bytes)?.into_iter().map(Entry::new).collect();
        Ok(cache.insert(Contents::new(&bytes, entries)).entries.clone())
    }

    fn parse(&self, bytes: &[u8]) -> Result<Vec<Record>, StateError> {
        let damaged = |why: &dyn ToString| StateError::Damaged(self.path.clone(), why.to_string());
        let stored: Json = serde_json::from_slice(bytes).map_err(|error| damaged(&error))?;
        match stored["version"].as_u64() {
            Some(newer) if newer > VERSION => Err(StateError::Newer(self.path.clone(), newer)),
            _ if stored["checksum"] != checksum(&stored["disks"].to_string()) => {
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
            std::fs::write(dir.path().join(FILE), text).unwrap();
            Records { path: dir.path().join(FILE), cache: Arc::default() }.load()
        };
        let records = load(GOLDEN).unwrap();
        let key: Vec<_> = (0..64).collect();
        assert!(records[0].has_key(&key) && !records[0].has_key(&key[..32]));
        assert_eq!(encode(&records), GOLDEN);
        let damaged = load(&GOLDEN.replace("disk.raw", "disk.rav")).unwrap_err();
        assert!(damaged.message.contains("checksum"), "{damaged}");
    }

    #[test]
    fn no_edit_is_lost_between_threads_or_between_two_daemons() {
        let dir = tempfile::tempdir().unwrap();
        let daemons =
            [(); 2].map(|()| Records { path: dir.path().join(FILE), cache: Arc::default() });
        let golden = daemons[0].parse(GOLDEN.as_bytes()).unwrap().remove(0);
        std::thread::scope(|scope| {
            for (number, records) in daemons.iter().cycle().take(8).enumerate() {
                let entry = Entry::new(Record { id: number.to_string(), ..golden.clone() });
                scope.spawn(move || records.edit(|all| all.push(entry)).unwrap());
            }
        });
        assert_eq!(daemons.each_ref().map(|it| it.load().unwrap().len()), [8, 8]);
        daemons[0].edit(Vec::clear).unwrap();
        assert!(daemons[1].load().unwrap().is_empty());
    }
}
