//! From a file that has been read to the parts that are to be applied.

use std::collections::BTreeSet;

use control_api::text::list;
use serde_json::Value as Json;

use super::attempt::Consented;
use super::load::Loaded;
use super::merge::Absent;
use super::parts::Part;
use super::record::Record;
use crate::topology::spec::{Spec, Table};
use crate::topology::{Id, Problem};
use crate::{ChangeError, ChangeOptions, Consent, Engine, Request};

impl Engine {
    /// Stands in for a record that the state directory lacks. If the file is older than the saved
    /// state, their differences are taken to come from commands, and are named in the problem.
    /// Otherwise the file has been edited, and its resources replace the saved ones.
    pub(super) fn guess_record(&self, loaded: &Loaded) -> (Record, Option<Problem>) {
        let (key, file, saved) = (&loaded.key, &loaded.topology, &self.declared().topology);
        let is_related = file.resources.keys().any(|id| saved.resources.contains_key(id));
        if !is_related || !loaded.is_older_than(&self.state().topology_file()) {
            return (Record::of_saved(key, file, saved), None);
        }
        let differing = file.resources.iter().filter(|(id, it)| {
            saved.resources.get(id).is_none_or(|saved| saved.keys() != it.keys())
        });
        let differing = list(differing.map(|(id, _)| id));
        let cause =
            format!("{key:?} is older than the saved state, and is not applied to {differing}");
        let problem = Problem::new(cause, "`apply` the file if it should be");
        (Record::of(key, file), (!differing.is_empty()).then_some(problem))
    }

    /// Applies the top-level keys that have changed in a file, and returns its other changes with
    /// whether all of those are sound.
    fn compare(&self, loaded: &Loaded, prune: bool, faulty: &mut BTreeSet<Id>) -> (Part, bool) {
        let progress = &self.startup.progress;
        progress.reset(Some(loaded.source.clone()));
        loaded.mistakes.iter().for_each(|mistakes| progress.add_notice(mistakes));
        let absent = match (loaded.is_complete, prune) {
            (false, _) => Absent::Unknown,
            (true, false) => Absent::Keep,
            (true, true) => Absent::Prune,
        };
        let mut own = self.startup.record.lock();
        let stored = self.records().load(self.registry(), &loaded.key);
        let (record, doubt) = stored.map_or_else(|| self.guess_record(loaded), |it| (it, None));
        doubt.iter().for_each(|doubt| progress.add_notice(doubt));
        let record = own.insert(record);
        let (saved, settings) = (self.declared(), loaded.topology.settings.write());
        let wanted = record.wanted_settings(&settings, &saved.topology, absent);
        record.compare(&loaded.topology, &saved.topology, absent);
        let (all, mut problems) = Part::of_record(self.registry(), record, &saved.topology, faulty);
        drop(own);

        match self.change_settings(&saved.topology.settings.write(), wanted) {
            Ok(()) => self.startup.record.lock().iter_mut().for_each(|record| {
                record.settings.retain(|_, _| absent == Absent::Unknown);
                record.settings.extend(settings.clone());
            }),
            Err(ChangeError::Invalid(more) | ChangeError::Refused(more)) => problems.extend(more),
        }
        let checked = problems.or(()).map_err(|it| progress.add_notice(progress.locate(it)));
        (all, checked.is_ok())
    }

    fn change_settings(&self, saved: &Table, mut keys: Table) -> Result<(), ChangeError> {
        if keys == *saved {
            return Ok(());
        }
        saved.keys().for_each(|key| _ = keys.entry(key).or_insert(Json::Null));
        keys.retain(|key, value| saved.get(key) != Some(value));
        self.change(Request::Tune { keys }, ChangeOptions::default()).map(drop)
    }

    /// Applies what has changed in a file, and what `consent` names. `is_first` is as in
    /// [`Self::apply_parts`].
    pub(super) fn apply_changes(
        &self,
        loaded: Option<Loaded>,
        prune: bool,
        consent: &Consent,
        is_first: bool,
    ) {
        let mut faulty = loaded.as_ref().map(|it| it.faulty.clone()).unwrap_or_default();
        let compared = loaded.map(|loaded| self.compare(&loaded, prune, &mut faulty));
        let ((mut all, is_sound), saved) = (compared.unwrap_or_default(), self.declared());
        let mut desired = saved.topology.clone();
        all.apply_to(&mut desired);
        let resolve = |flag, names: &[String]| {
            let ids = Consent::resolve(flag, names, &saved.topology, &desired);
            ids.inspect_err(|problem| self.startup.progress.add_notice(problem)).unwrap_or_default()
        };
        let (erased, adopted) =
            (resolve("erase", &consent.erase), resolve("adopt", &consent.adopt));
        // Adopting also covers the files under a resource.
        let has_path = |id: &Id| desired.resources.get(id).is_some_and(|it| it.path().is_some());
        let files = desired.with_bases(&adopted).into_iter().filter(has_path);
        all.include(&saved.topology, files.chain(&erased | &adopted));

        let mut parts = all.split(&saved.topology, &faulty);
        parts.iter_mut().for_each(|part| part.is_faulty |= part.prunes() && !is_sound);
        // An upgrade would not know of the mistakes, and would apply the rest of their parts.
        self.edit_record(|record| {
            for part in parts.iter().filter(|part| part.is_faulty) {
                record.unapplied.retain(|id, _| !part.edits.contains_key(id));
                record.has_pruned &= !part.prunes();
            }
        });
        self.apply_parts(parts, Consented { erased, adopted }, is_first);
    }
}
