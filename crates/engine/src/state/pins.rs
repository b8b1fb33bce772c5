//! The identity that each resource's storage had when it last ran, so that no other is served in
//! its place.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use durable_file::Staged;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use super::StateError;
use super::saved::JsonText;
use crate::topology::Id;

const FILE: &str = "pins.json";
const VERSION: u64 = 1;

#[derive(Deserialize)]
struct Stored {
    version: u64,
    #[serde(default)]
    pins: BTreeMap<String, Json>,
}

#[derive(PartialEq)]
struct Pin {
    value: Json,
    text: String,
}

impl Pin {
    fn new(value: Json) -> Arc<Self> {
        Arc::new(Self { text: JsonText::entry(&value), value })
    }
}

#[derive(Default)]
struct Table {
    current: BTreeMap<String, Arc<Pin>>,
    /// What is to be saved, which leaves out what changes in progress have pinned.
    committed: BTreeMap<String, Arc<Pin>>,
    /// The resources that changes in progress have.
    held: BTreeSet<String>,
    is_unsaved: bool,
}

impl Table {
    fn put(&mut self, key: &str, pin: Option<Arc<Pin>>) {
        let put = |pins: &mut BTreeMap<_, _>| match &pin {
            Some(pin) => pins.insert(key.to_owned(), pin.clone()),
            None => pins.remove(key),
        };
        put(&mut self.current);
        if !self.held.contains(key) {
            self.is_unsaved |= put(&mut self.committed) != pin;
        }
    }
}

/// The pins of some resources, as they were before a change.
pub(crate) struct HeldPins(Vec<(String, Option<Arc<Pin>>)>);

/// Each resource's pin, which only its own kind can read.
pub struct Pins {
    path: PathBuf,
    table: Mutex<Table>,
    /// Held while the file is written. It has whether the last attempt failed.
    saving: Mutex<bool>,
}

impl Pins {
    pub(crate) fn load(state_dir: &Path) -> Result<Self, StateError> {
        let path = state_dir.join(FILE);
        let pins = match fs::read(&path).map(|bytes| serde_json::from_slice(&bytes)) {
            Ok(Ok(Stored { version: VERSION, pins })) => pins,
            Ok(Ok(Stored { version, .. })) => return Err(StateError::Newer(path, version)),
            Ok(Err(error)) => return Err(StateError::Damaged(path, error.to_string())),
            Err(error) if error.kind() == io::ErrorKind::NotFound => BTreeMap::new(),
            Err(error) => return Err(StateError::Io("read", path, error)),
        };
        let current: BTreeMap<_, _> = pins.into_iter().map(|(id, it)| (id, Pin::new(it))).collect();
        let table = Table { committed: current.clone(), current, ..Table::default() };
        Ok(Self { path, table: Mutex::new(table), saving: Mutex::default() })
    }

    /// The pin of `id`, if it has one of this type.
    pub fn get<T: DeserializeOwned>(&self, id: &Id) -> Option<T> {
        T::deserialize(&self.table.lock().current.get(&id.to_string())?.value).ok()
    }

    /// The pins of this type whose JSON contains `text`, each with its resource's id. That is far
    /// quicker than reading them all, which an empty `text` does.
    pub fn containing<T: DeserializeOwned>(&self, text: &str) -> Vec<(String, T)> {
        let table = self.table.lock();
        let found = table.current.iter().filter(|(_, pin)| pin.text.contains(text));
        found.filter_map(|(id, pin)| Some((id.clone(), T::deserialize(&pin.value).ok()?))).collect()
    }

    /// All pins of this type, each with its resource's id.
    pub fn all<T: DeserializeOwned>(&self) -> Vec<(String, T)> {
        self.containing("")
    }

    pub(crate) fn set(&self, id: &Id, pin: impl Serialize) {
        self.table.lock().put(&id.to_string(), Some(Pin::new(json!(pin))));
    }

    pub(crate) fn forget(&self, id: &Id) {
        self.table.lock().put(&id.to_string(), None);
    }

    /// Keeps what is pinned for `ids` from being saved, until [`Self::accept`] or [`Self::restore`].
    pub(crate) fn hold<'a>(&self, ids: impl IntoIterator<Item = &'a Id>) -> HeldPins {
        let mut table = self.table.lock();
        let keys: Vec<_> = ids.into_iter().map(Id::to_string).collect();
        table.held.extend(keys.iter().cloned());
        HeldPins(
            keys.into_iter().map(|key| (key.clone(), table.current.get(&key).cloned())).collect(),
        )
    }

    pub(crate) fn accept(&self, held: &HeldPins) {
        let mut table = self.table.lock();
        for (key, _) in &held.0 {
            table.held.remove(key);
            let pin = table.current.get(key).cloned();
            table.put(key, pin);
        }
    }

    /// Takes the pins back to what they were, also after [`Self::accept`].
    pub(crate) fn restore(&self, held: HeldPins) {
        let mut table = self.table.lock();
        for (key, pin) in held.0 {
            table.held.remove(&key);
            table.put(&key, pin);
        }
    }

    /// Makes the pins durable, if they have changed.
    pub(crate) fn save(&self) -> Result<(), StateError> {
        let mut has_failed = self.saving.lock();
        let mut table = self.table.lock();
        if !std::mem::take(&mut table.is_unsaved) {
            return Ok(());
        }
        let mut text = JsonText::new(&json!({ "version": VERSION }));
        table.committed.iter().for_each(|(id, pin)| text.add("pins", id, &pin.text));
        drop(table);
        let saved = Staged::write(&self.path, &text.finish()).and_then(Staged::commit);
        *has_failed = saved.is_err();
        Ok(saved.inspect_err(|_| self.table.lock().is_unsaved = true)?)
    }

    /// Saves pins that no request waits for. After a failure, the next save has them too.
    pub(crate) fn save_or_warn(&self) {
        let is_known = *self.saving.lock();
        if let Err(error) = self.save()
            && !is_known
        {
            tracing::warn!("{error}");
        }
    }
}
