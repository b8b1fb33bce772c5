//! How far each part of the file has got, for `status` and for those who wait.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use control_api::text::list;
use parking_lot::{Condvar, Mutex};

use super::parts::Part;
use crate::topology::file::Source;
use crate::topology::{Problems, Topology};
use crate::workers::{TICK, Workers};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    /// The first attempt is under way.
    Trying,
    Waiting,
    Retrying,
    Refused,
}

struct Entry {
    part: Arc<Part>,
    phase: Phase,
    /// Why the part is not applied.
    reason: String,
}

#[derive(Default)]
struct State {
    /// The [key](super::file_key) of the file, once that is known.
    file: Option<String>,
    /// What is wrong with the file as a whole, or with entries that were left out.
    notices: Vec<String>,
    source: Option<Arc<Source>>,
    parts: BTreeMap<usize, Entry>,
    next_number: usize,
    last_progress: Option<Instant>,
}

/// The parts of the file that are not applied yet. `status` reads this, so its lock is never held
/// while storage is touched.
#[derive(Default)]
pub(super) struct Progress {
    state: Mutex<State>,
    changed: Condvar,
}

impl Entry {
    fn describe(&self) -> String {
        let ids = list(self.part.edits.keys());
        match self.phase {
            Phase::Trying => format!("the change to {ids} is still being applied"),
            Phase::Refused => format!("the change to {ids} is refused: {}", self.reason),
            Phase::Waiting | Phase::Retrying => {
                format!("the change to {ids} waits: {}", self.reason)
            }
        }
    }
}

impl Progress {
    /// Forgets all parts and notices. Problems are located in `source` from now on.
    pub(super) fn reset(&self, source: Option<Arc<Source>>) {
        let mut state = self.state.lock();
        *state = State {
            source,
            file: state.file.take(),
            next_number: state.next_number,
            ..State::default()
        };
    }

    pub(super) fn file(&self) -> Option<String> {
        self.state.lock().file.clone()
    }

    pub(super) fn set_file(&self, key: &str) {
        self.state.lock().file = Some(key.to_owned());
    }

    pub(super) fn add_notice(&self, notice: impl ToString) {
        let (mut state, notice) = (self.state.lock(), notice.to_string());
        if !state.notices.contains(&notice) {
            tracing::error!("{notice}");
            state.notices.push(notice);
        }
    }

    pub(super) fn locate(&self, problems: Problems) -> String {
        let source = self.state.lock().source.clone();
        source.map_or(problems.to_string(), |source| source.locate(problems).to_string())
    }

    pub(super) fn describe(&self, declared: &Topology) -> Vec<String> {
        let state = self.state.lock();
        let parts = state.parts.values().filter(|entry| !entry.part.is_overruled(declared));
        state.notices.iter().cloned().chain(parts.map(Entry::describe)).collect()
    }

    /// Whether a part may still be applied.
    pub(super) fn is_unfinished(&self) -> bool {
        self.state.lock().parts.values().any(|entry| entry.phase != Phase::Refused)
    }

    pub(super) fn add(&self, part: Part) -> usize {
        let mut state = self.state.lock();
        state.next_number += 1;
        let number = state.next_number;
        let entry = Entry { part: Arc::new(part), phase: Phase::Trying, reason: String::new() };
        state.parts.insert(number, entry);
        state.last_progress = Some(Instant::now());
        number
    }

    pub(super) fn part(&self, number: usize) -> Option<Arc<Part>> {
        self.state.lock().parts.get(&number).map(|entry| entry.part.clone())
    }

    pub(super) fn numbers(&self, phase: Phase) -> Vec<usize> {
        let state = self.state.lock();
        state.parts.iter().filter(|(_, it)| it.phase == phase).map(|(&number, _)| number).collect()
    }

    /// Returns the numbers of the waiting parts, which the caller must try again.
    pub(super) fn begin_retries(&self) -> Vec<usize> {
        let mut state = self.state.lock();
        let waiting = state.parts.iter_mut().filter(|(_, entry)| entry.phase == Phase::Waiting);
        let begin = |(&number, entry): (&usize, &mut Entry)| {
            entry.phase = Phase::Retrying;
            number
        };
        waiting.map(begin).collect()
    }

    /// Waits until no part is at its first attempt, or none has made progress for `timeout`.
    /// Returns false in the second case.
    pub(super) fn wait(&self, workers: &Workers, timeout: Duration) -> bool {
        let mut state = self.state.lock();
        while state.parts.values().any(|entry| entry.phase == Phase::Trying) {
            if state.last_progress.is_none_or(|time| time.elapsed() > timeout) {
                return false;
            }
            workers.top_up();
            self.changed.wait_for(&mut state, TICK);
        }
        true
    }

    /// Notes why a part is not applied, or with `None` that it is done with.
    pub(super) fn settle(&self, number: usize, outcome: Option<(Phase, String)>) {
        let mut state = self.state.lock();
        match outcome.zip(state.parts.get_mut(&number)) {
            Some(((phase, reason), entry)) => {
                let is_new = entry.reason != reason;
                (entry.phase, entry.reason) = (phase, reason);
                if is_new {
                    tracing::error!("{}", entry.describe());
                }
            }
            None => _ = state.parts.remove(&number),
        }
        state.last_progress = Some(Instant::now());
        self.changed.notify_all();
    }
}
