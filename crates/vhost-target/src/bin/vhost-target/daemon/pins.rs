//! The identity that each resource's storage had when it last ran, so that no other is served in
//! its place.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{fs, io};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::state::{Staged, StateError};
use crate::topology::Id;

const FILE: &str = "pins.json";
const VERSION: u64 = 1;

/// Each resource's pin, which only its own kind can read, by the resource's id.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct PinTable(BTreeMap<String, Json>);

#[derive(Deserialize, Serialize)]
struct Stored {
    version: u64,
    #[serde(default)]
    pins: BTreeMap<String, Json>,
}

pub(crate) struct Pins {
    path: PathBuf,
    table: Mutex<PinTable>,
    saved: Mutex<PinTable>,
}

fn lock(table: &Mutex<PinTable>) -> MutexGuard<'_, PinTable> {
    table.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Pins {
    pub(super) fn load(state_dir: &Path) -> Result<Self, StateError> {
        let path = state_dir.join(FILE);
        let table = match fs::read(&path).map(|bytes| serde_json::from_slice(&bytes)) {
            Ok(Ok(Stored { version: VERSION, pins })) => PinTable(pins),
            Ok(Ok(Stored { version, .. })) => return Err(StateError::Newer(path, version)),
            Ok(Err(error)) => return Err(StateError::Damaged(path, error.to_string())),
            Err(error) if error.kind() == io::ErrorKind::NotFound => PinTable::default(),
            Err(error) => return Err(StateError::Io("read", path, error)),
        };
        Ok(Self { path, saved: table.clone().into(), table: table.into() })
    }

    /// The pin of `id`, if it has one of this type.
    pub(crate) fn get<T: DeserializeOwned>(&self, id: &Id) -> Option<T> {
        T::deserialize(lock(&self.table).0.get(&id.to_string())?).ok()
    }

    /// All pins of this type, each with its resource's id.
    pub(crate) fn all<T: DeserializeOwned>(&self) -> Vec<(String, T)> {
        let read = |(id, pin): (&String, &Json)| Some((id.clone(), T::deserialize(pin).ok()?));
        lock(&self.table).0.iter().filter_map(read).collect()
    }

    pub(crate) fn set(&self, id: &Id, pin: impl Serialize) {
        lock(&self.table).0.insert(id.to_string(), serde_json::json!(pin));
    }

    pub(super) fn forget(&self, id: &Id) {
        lock(&self.table).0.remove(&id.to_string());
    }

    pub(super) fn snapshot(&self) -> PinTable {
        lock(&self.table).clone()
    }

    pub(super) fn restore(&self, snapshot: PinTable) {
        *lock(&self.table) = snapshot;
    }

    /// Makes the pins durable, if they have changed.
    pub(crate) fn save(&self) -> Result<(), StateError> {
        let (mut saved, table) = (lock(&self.saved), self.snapshot());
        if *saved != table {
            let stored = Stored { version: VERSION, pins: table.0.clone() };
            Staged::write(&self.path, &serde_json::json!(stored))?.commit()?;
            *saved = table;
        }
        Ok(())
    }
}
