//! Keeps the record of a plain disk current while its bdev runs.

use std::sync::Arc;
use std::thread;

use bdev::Crypt;
use parking_lot::Mutex;

use super::base::{Base, unreadable};
use super::records::{Entry, Record, Records};
use super::sample::Sample;
use engine::topology::Problem;

/// Updates one plain disk's record. The state is `None` once the bdev has stopped, so that no
/// thread keeps the base open.
pub(super) struct Tracker(Arc<Mutex<Option<State>>>);

struct State {
    base: Base,
    crypt: Arc<Crypt>,
    records: Records,
    record: Record,
    /// The records that this one has taken the place of.
    displaced: Vec<Arc<Entry>>,
    is_saved: bool,
}

impl State {
    fn save(&mut self) -> Result<(), Problem> {
        let Self { record, displaced, is_saved, .. } = self;
        self.records.edit(|all| match all.iter_mut().find(|it| it.run == record.run) {
            Some(saved) => *saved = Entry::new(record.clone()),
            // A successor has the disk.
            None if *is_saved => {}
            None => {
                all.retain(|it| displaced.iter().all(|old| old.run != it.run));
                all.push(Entry::new(record.clone()));
            }
        })?;
        *is_saved = true;
        Ok(())
    }

    /// The disk is in use or on its way out, so a failure here must not stop anything.
    fn refresh(&mut self, is_closed: bool) {
        if !self.base.bdev.is_reachable() {
            return;
        }
        let hints = [self.record.sample.data_at, self.crypt.first_write()];
        let sample = Sample::take(&self.base, &self.crypt, hints).map_err(unreadable);
        let saved = sample.and_then(|sample| {
            (self.record.sample, self.record.is_closed) = (sample, is_closed);
            self.save()
        });
        if let Err(problem) = saved {
            tracing::warn!("cannot note what bdev {:?} holds: {problem}", self.record.name);
        }
    }
}

impl Tracker {
    /// Saves `record`. A disk that `is_known` starts even if the state directory is full.
    pub(super) fn start(
        (base, crypt): (&Base, &Arc<Crypt>),
        records: Records,
        (record, displaced): (Record, Vec<Arc<Entry>>),
        is_known: bool,
    ) -> Result<Self, Problem> {
        let (base, is_saved) = (base.clone(), false);
        let mut state = State { base, crypt: crypt.clone(), records, record, displaced, is_saved };
        match state.save() {
            Err(problem) if is_known => tracing::warn!("{problem}"),
            saved => saved?,
        }
        let state = Arc::new(Mutex::new(Some(state)));
        // After a crash, only this tells a disk that was never written from one that was blanked.
        let weak = Arc::downgrade(&state);
        let refresh = move || weak.upgrade().map(Self).inspect(Self::refresh).map(drop);
        crypt.on_first_durable_write(|| {
            if let Err(cause) = thread::Builder::new().name("crypt-sample".into()).spawn(refresh) {
                tracing::warn!("a plain disk's first write is noted only as it stops: {cause}");
            }
        });
        Ok(Self(state))
    }

    pub(super) fn refresh(&self) {
        self.0.lock().iter_mut().for_each(|state| state.refresh(false));
    }

    pub(super) fn stop(self) {
        self.0.lock().take().iter_mut().for_each(|state| state.refresh(true));
    }

    /// Puts the records back as they were.
    pub(super) fn undo(self) -> Result<(), Problem> {
        let Some(state) = self.0.lock().take().filter(|state| state.is_saved) else {
            return Ok(());
        };
        state.records.edit(|all| {
            all.retain(|it| it.run != state.record.run);
            all.extend(state.displaced);
        })
    }
}
