//! Starting from the saved state and a topology file, so that no fault in either stops the rest.
//!
//! | Step | Module |
//! |---|---|
//! | Read the entries of the file that have no mistakes | `load` |
//! | Find what has changed, key by key, since the file was last applied | `changes`, `record`, `merge` |
//! | Divide that into independent parts | `parts` |
//! | Apply each part by itself, or leave its saved version in service | `attempt` |
//! | Do so side by side, and try again the parts that wait for something | `apply` |
//! | Tell `status` what is not applied | `progress` |

mod apply;
mod attempt;
mod changes;
mod load;
mod merge;
mod parts;
mod progress;
mod record;

use std::collections::BTreeSet;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use control_api::Outcome;
use parking_lot::Mutex;

use self::attempt::Consented;
use self::load::Loaded;
pub use self::load::{Interpret, RunFile};
use self::parts::Part;
use self::progress::Progress;
pub use self::record::file_key;
use self::record::{Record, Records};
use crate::topology::file::FileError;
use crate::topology::{Id, Problem, Topology};
use crate::workers::{Task, Workers};
use crate::{ChangeError, ChangeOptions, Consent, Engine, Request, Session};

/// How long the saved resources wait for the file to be read.
const READ_TIMEOUT: Duration = Duration::from_secs(3);

/// The pauses between attempts at what waits.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);

#[derive(Default)]
pub(crate) struct Startup {
    /// The record of the file that the engine was started with. It is locked while any record is
    /// read or written.
    record: Mutex<Option<Record>>,
    progress: Progress,
    /// The threads of the attempts. These wait for starts, and so must not take the starts' threads.
    workers: Workers,
}

/// A file that is being read on another thread, since its filesystem may hang.
struct Reading {
    file: RunFile,
    /// This is `None` between attempts.
    result: Option<Receiver<Result<Loaded, FileError>>>,
}

impl Engine {
    /// Starts all that was saved, with the changes that `file` has had since it was last applied.
    /// This never fails: see [`Self::unapplied`], and [`Self::wait_for_starts`].
    pub fn start_saved(&self, file: Option<RunFile>, consent: &Consent) {
        let mut reading = file.map(|file| self.read(file));
        let prune = reading.as_ref().is_some_and(|it| it.file.prune);
        let loaded = self.take_loaded(&mut reading);
        self.apply_changes(loaded, prune, consent, true);
        self.retry_in_background(reading);
    }

    /// Notes that no file has been applied, as is so in a state directory with no saved state.
    pub fn forget_files(&self) {
        self.records().reset();
    }

    /// Applies the whole of `file`, which has `topology`, or nothing of it. This is how an engine
    /// with no saved state starts.
    pub fn start_fresh(
        &self,
        file: &RunFile,
        topology: Topology,
        options: ChangeOptions,
    ) -> Result<Outcome, ChangeError> {
        let key = file_key(&file.path);
        self.startup.progress.set_file(&key);
        let outcome = self.session().apply_file(&key, topology, file.prune, options)?;
        crate::jobs::Jobs::resume(&self.share());
        Ok(outcome)
    }

    /// After an upgrade, goes on with the parts of `file` that the last process was waiting to
    /// apply. Later edits of the file are left for the next start. This returns at once.
    pub fn resume_file(&self, file: RunFile) {
        let engine = self.share();
        self.workers.submit(Task::new(move || {
            let key = file_key(&file.path);
            engine.startup.progress.set_file(&key);
            let is_known = || engine.records().load(engine.registry(), &key).is_some();
            let needs_file = key != "-" && !is_known();
            let loaded = needs_file
                .then(|| file.load_sound_part(engine.registry(), key.clone()).ok())
                .flatten();
            // An upgrade must not begin between reading the record and writing it.
            let mut session = engine.session();
            let Ok(()) = session.lock([]) else { return };
            let mut own = engine.startup.record.lock();
            let stored = engine.records().load(engine.registry(), &key);
            let Some(mut record) = stored.or_else(|| Some(engine.guess_record(&loaded?).0)) else {
                return;
            };
            let saved = engine.declared();
            record.drop_overruled(&saved.topology);
            engine.save_record(&record);
            let mut faulty = BTreeSet::new();
            let (all, _) =
                Part::of_record(engine.registry(), &record, &saved.topology, &mut faulty);
            *own = Some(record);
            drop((own, session));
            let parts = all.split(&saved.topology, &faulty);
            if !parts.is_empty() {
                engine.apply_parts(parts, Consented::default(), false);
                engine.retry_in_background(None);
            }
        }));
    }

    /// What the engine could not apply of the file that it was started with, and why.
    pub fn unapplied(&self) -> Vec<String> {
        self.startup.progress.describe(&self.declared().topology)
    }

    /// Returns false if a part of the file is at its first attempt, and none has ended for `timeout`.
    pub(crate) fn wait_for_file(&self, timeout: Duration) -> bool {
        self.startup.progress.wait(&self.startup.workers, timeout)
    }

    /// Notes an orderly stop, after which a start with `prune` deletes all that the file lacks.
    pub(crate) fn note_orderly_stop(&self) {
        self.edit_record(|record| record.has_pruned = false);
    }

    fn records(&self) -> Records {
        Records::new(self.state().path())
    }

    fn save_record(&self, record: &Record) -> Option<Problem> {
        let error = self.records().save(record).err()?;
        let cause = format!("cannot record {:?} as applied: {error}", record.file);
        let problem = Problem::new(cause, "`apply` it again, or the next start may undo changes");
        tracing::warn!("{problem}");
        Some(problem)
    }

    fn edit_record(&self, edit: impl FnOnce(&mut Record)) {
        if let Some(record) = &mut *self.startup.record.lock() {
            edit(record);
            self.save_record(record);
        }
    }

    fn is_in_run_file(&self, id: &Id) -> bool {
        let has = |it: &Record| it.resources.contains_key(id) || it.unapplied.contains_key(id);
        self.startup.record.lock().as_ref().is_none_or(has)
    }

    fn read(&self, file: RunFile) -> Reading {
        let ((sender, result), copy, engine) = (mpsc::channel(), file.clone(), self.share());
        self.workers.submit_first(Task::new(move || {
            let key = file_key(&copy.path);
            engine.startup.progress.set_file(&key);
            let _ = sender.send(copy.load_sound_part(engine.registry(), key));
        }));
        Reading { file, result: Some(result) }
    }

    /// Waits for the file to be read. `reading` stays if the file may yet become readable.
    fn take_loaded(&self, reading: &mut Option<Reading>) -> Option<Loaded> {
        let mut current = reading.take()?;
        if current.result.is_none() {
            current = self.read(current.file);
        }
        let notice = match current.result.as_ref()?.recv_timeout(READ_TIMEOUT) {
            Ok(Ok(loaded)) => return Some(loaded),
            Ok(Err(error)) => {
                let may_pass = matches!(error, FileError::Unreadable(..));
                current.result = None;
                *reading = (may_pass && current.file.can_be_reread()).then_some(current);
                error.to_string()
            }
            Err(_) => {
                let path = &reading.insert(current).file.path;
                format!("{path:?} has not been read yet; check its filesystem")
            }
        };
        self.startup.progress.add_notice(notice);
        None
    }

    /// Goes on until the file has been read, and each of its parts is applied or refused.
    fn retry_in_background(&self, mut reading: Option<Reading>) {
        if reading.is_none() && !self.startup.progress.is_unfinished() {
            return;
        }
        let (engine, mut pause) = (self.downgrade(), FIRST_PAUSE);
        let retry = move || {
            loop {
                thread::sleep(pause);
                pause = LONGEST_PAUSE.min(2 * pause);
                let Some(engine) = engine.upgrade().filter(|it| it.ensure_active().is_ok()) else {
                    return;
                };
                // A file that comes late prunes nothing, since commands may have been given.
                if let Some(loaded) = engine.take_loaded(&mut reading) {
                    engine.apply_changes(Some(loaded), false, &Consent::default(), false);
                }
                if reading.is_none() && !engine.startup.progress.is_unfinished() {
                    return;
                }
                engine.retry_parts();
            }
        };
        if let Err(error) = thread::Builder::new().name("run-file".into()).spawn(retry) {
            let cause = format!("cannot start a thread to retry the file's changes: {error}");
            self.startup.progress.add_notice(Problem::new(cause, "`apply` the file"));
        }
    }
}

impl Session {
    /// Makes a [`Request::Apply`] of the file whose [key](file_key) is `file`, and records that. A
    /// later start with the same file then applies only what has changed in it.
    pub fn apply_file(
        &mut self,
        file: &str,
        topology: Topology,
        prune: bool,
        options: ChangeOptions,
    ) -> Result<Outcome, ChangeError> {
        let (mut record, is_dry_run) = (Record::of(file, &topology), options.dry_run);
        let mut outcome = self.change(Request::Apply { topology, prune }, options)?;
        if is_dry_run {
            return Ok(outcome);
        }
        let mut own = self.startup.record.lock();
        let run_file = self.startup.progress.file();
        let is_own = run_file.as_deref() == Some(file);
        record.has_pruned = prune || is_own && own.as_ref().is_some_and(|own| own.has_pruned);
        outcome.warnings.extend(self.save_record(&record));
        self.records().trim(run_file.as_deref());
        if is_own {
            *own = Some(record);
            self.startup.progress.reset(None);
        }
        Ok(outcome)
    }
}
