//! From a request to the locks that it needs, and to the part of the topology that it concerns.
//!
//! All later steps of a change see only that part. So they neither touch an unrelated resource's
//! storage, nor take longer for there being many.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::request::Goal;
use super::{ChangeOptions, Consent, Request};
use crate::locks::{Conflict, LOCK_TIMEOUT, Scope, Table};
use crate::state::Delta;
use crate::topology::{Id, Problem, Resource, Topology, Users, rules};
use crate::{ChangeError, Declared, Session, Use};

/// How long a change waits for a busy resource that it could do without.
const GRACE: Duration = Duration::from_secs(2);

/// A file is applied in two passes, so that a change which hangs has locked only its own stacks.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pass {
    /// The resources that differ, with what they need. If none differs, all of the file.
    First,
    /// The rest of the file, which may have grown, drifted or failed. A problem there is a warning.
    Rest,
}

/// A change that has its locks.
pub(super) struct Admitted {
    pub(super) delta: Arc<Delta>,
    /// The resources that it may start, stop or update.
    pub(super) exclusive: BTreeSet<Id>,
    /// The locked resources and all under them, as they are declared now.
    pub(super) current: Topology,
    pub(super) goal: Goal,
    /// Failed stacks that a file names and leaves as they are. They are tried after the change.
    pub(super) unchanged_failures: BTreeSet<Id>,
    /// Whether the request has resources that are left to [`Pass::Rest`].
    pub(super) has_rest: bool,
    pub(super) warnings: Vec<Problem>,
}

impl Session {
    pub(super) fn admit(
        &self,
        request: &Request,
        options: &ChangeOptions,
        pass: Pass,
    ) -> Result<Admitted, ChangeError> {
        let mut stuck = self.unresponsive(request);
        let (start, mut table) = (Instant::now(), self.locks.table());
        let mut deadline = start + GRACE;
        loop {
            table.ensure_active()?;
            let (admitted, scope) = self.draft(request, (options, pass), &table, &stuck)?;
            let Some(conflict) = self.obstacle(&table, &admitted.delta, &scope) else {
                table.grant(self.owner, scope, Some(admitted.delta.clone()));
                return Ok(admitted);
            };
            let is_blocked = |table: &Table| {
                table.ensure_active().is_ok()
                    && self.obstacle(table, &admitted.delta, &scope).is_some()
            };
            if self.locks.wait(&mut table, deadline, is_blocked) {
                continue;
            }
            if start.elapsed() >= LOCK_TIMEOUT {
                return Err(conflict.refusal().into());
            }
            deadline = Instant::now() + GRACE;
            stuck.append(&mut table.busy(self.owner));
            let Delta { ids, before, after } = &*admitted.delta;
            let is_deleted = |id: &&Id| !after.topology.resources.contains_key(id);
            // A resource whose start hangs can still be deleted.
            for id in
                ids.iter().filter(is_deleted).filter(|id| !options.dry_run && !self.is_running(id))
            {
                if table.abandon(id, before.topology.with_storage(&[id.clone()].into())) {
                    self.inventory().failures.insert(id.clone(), "its start has not ended".into());
                }
            }
        }
    }

    /// The running resources that a file names, and whose filesystems do not answer.
    fn unresponsive(&self, request: &Request) -> BTreeSet<Id> {
        let Request::Apply { topology, .. } = request else { return BTreeSet::new() };
        let declared = self.declared();
        let mut by_filesystem = BTreeMap::<_, (Vec<_>, Vec<PathBuf>)>::new();
        for id in topology.resources.keys() {
            let path = declared.topology.resources.get(id).and_then(Resource::path);
            if let Some((path, filesystem)) =
                path.zip(self.instance(id).and_then(|it| it.filesystem()))
            {
                let (ids, paths) = by_filesystem.entry(filesystem).or_default();
                ids.push(id.clone());
                paths.push(path.into());
            }
        }
        let silent = by_filesystem.into_iter().filter_map(|(filesystem, (ids, paths))| {
            let look = move || paths.iter().for_each(|path| drop(path.metadata()));
            self.probe().ask(filesystem, look).is_none().then_some(ids)
        });
        silent.flatten().collect()
    }

    /// Works out the change from what is declared now. This touches no storage.
    fn draft(
        &self,
        request: &Request,
        (options, pass): (&ChangeOptions, Pass),
        table: &Table,
        stuck: &BTreeSet<Id>,
    ) -> Result<(Admitted, Scope), ChangeError> {
        let (before, users) = self.graph();
        let mut goal = match (request, pass) {
            // The file's specs are not applied again, since a later command may have changed them.
            (Request::Apply { topology, .. }, Pass::Rest) => Goal::refreshing(topology, &before),
            _ => request.clone().goal(self.registry(), &before)?,
        };
        let Consent { erase, adopt } = &options.consent;
        goal.erased = Consent::resolve("erase", erase, &before.topology, &goal.declared.topology)?;
        goal.adopted = Consent::resolve("adopt", adopt, &before.topology, &goal.declared.topology)?;
        goal.adopt_files();
        let delta = Arc::new(Delta::between(before, Arc::new(std::mem::take(&mut goal.declared))));
        let (current, desired) = (&delta.before.topology, &delta.after.topology);
        let users = users.edited(current, desired, &delta.ids);

        let mut changed = &goal.erased | &goal.adopted;
        changed.extend(delta.ids.iter().cloned());
        let (mut unchanged_failures, mut warnings) = (BTreeSet::new(), Vec::new());
        let mut has_rest = false;
        if !goal.is_single {
            let (above, count) = (users.above(&changed), goal.named.len());
            let affected = desired.with_bases(&above);
            if pass == Pass::First && !changed.is_empty() && !options.dry_run {
                let is_needed = |id: &Id| affected.contains(id) && !self.is_running(id);
                // Each device's `cores` are checked against the daemon's.
                let is_checked = |id: &Id| delta.changes_settings() && id.section.is_device();
                goal.named.retain(|id| {
                    above.contains(id) || is_needed(id) || is_checked(id) && self.is_running(id)
                });
                has_rest = goal.named.len() < count;
            }
            let stuck = &(stuck & &goal.named) - &changed;
            warnings.extend(stuck.iter().map(|id| {
                let cause = "it is busy or its storage does not answer, so it is left as it is";
                Problem::new(cause, "see `status`").of(id)
            }));
            let left_alone = &(&users.above(&stuck) | &desired.with_bases(&stuck)) - &changed;
            goal.named.retain(|id| !left_alone.contains(id));
            if pass == Pass::Rest || !changed.is_empty() {
                let is_down = |id: &Id| {
                    let stack = || users.above(&[id.clone()].into());
                    !self.is_running(id) && !stack().iter().any(|id| self.is_running(id))
                };
                let is_unrelated = |id: &Id| !affected.contains(id) && is_down(id);
                unchanged_failures.extend(goal.named.extract_if(.., is_unrelated));
            }
        }

        let mut exclusive = users.above(&(&(&changed | &goal.named) | &unchanged_failures));
        let mut needed = desired.with_needs(&goal.named);
        needed.retain(|id| !self.is_running(id));
        exclusive.append(&mut users.above(&needed));
        // A base that the change can do without is tried too, unless something else is at it.
        let mut optional = &desired.with_bases(&goal.named) - &exclusive;
        optional.retain(|id| !self.is_running(id));
        for id in optional {
            let mut above = Scope { exclusive: users.above(&[id].into()), ..Scope::default() };
            if table.conflict(self.owner, &above).is_none() {
                exclusive.append(&mut above.exclusive);
            }
        }
        let concerned = &desired.with_bases(&exclusive) | &current.with_bases(&exclusive);

        let rivals = sharers(desired, &users, &delta.ids, &exclusive);
        let checked = desired.part(&(&concerned | &desired.with_bases(&rivals)));
        rules::check_part(self.registry(), desired, &checked)?;

        let scope = Scope {
            shared: &concerned - &exclusive,
            exclusive: exclusive.clone(),
            settings: delta.changes_settings() || goal.names_cores,
        };
        let part = Declared { topology: desired.part(&concerned), demo: delta.after.demo.clone() };
        let current = current.part(&concerned);
        goal.narrow(part, &current);
        Ok((
            Admitted { delta, exclusive, current, goal, unchanged_failures, has_rest, warnings },
            scope,
        ))
    }

    /// What a change must wait for: a lock, or a change in progress that would clash with it.
    fn obstacle(&self, table: &Table, delta: &Delta, scope: &Scope) -> Option<Conflict> {
        table.conflict(self.owner, scope).or_else(|| {
            let clash = table.pending(self.owner).find(|other| self.clashes(delta, other))?;
            Some(clash.ids.first().cloned().map_or(Conflict::Engine, Conflict::Changing))
        })
    }

    /// Whether `delta` clashes with what `other` starts, or with what it has yet to close. A change
    /// closes the bases that it replaces or deletes only after they have ceased to be declared.
    fn clashes(&self, delta: &Delta, other: &Delta) -> bool {
        let declared = self.declared();
        let is_closing = |id: &Id| {
            let old = other.before.topology.resources.get(id);
            old.is_some() && old != declared.topology.resources.get(id)
        };
        self.cannot_coexist(delta, other)
            || other.ids.iter().any(is_closing) && self.cannot_coexist(delta, &other.reversed())
    }

    /// Whether two changes, each of which is sound, would together break a rule or claim one path.
    fn cannot_coexist(&self, delta: &Delta, other: &Delta) -> bool {
        let paths = |delta: &Delta| -> HashSet<PathBuf> {
            let resources =
                delta.ids.iter().filter_map(|id| delta.after.topology.resources.get(id));
            resources.filter_map(|it| Some(it.claim()?.path.into())).collect()
        };
        let mut both = Declared::clone(&self.declared());
        other.apply_to(&mut both);
        delta.apply_to(&mut both);
        let topology = &both.topology;
        let part = topology.part(&topology.with_bases(&(&delta.ids | &other.ids)));
        !paths(delta).is_disjoint(&paths(other))
            || rules::check_part(self.registry(), topology, &part).is_err()
    }
}

/// The resources that use some of the same bytes as one of `changed`, on a base that stays as it is.
fn sharers(
    topology: &Topology,
    users: &Users,
    changed: &BTreeSet<Id>,
    exclusive: &BTreeSet<Id>,
) -> BTreeSet<Id> {
    let bases = |id| topology.resources.get(id).map_or(&[][..], Resource::bases);
    let uses = changed.iter().flat_map(bases);
    let mut found = BTreeSet::new();
    for used in uses.filter(|used| !used.bytes.is_empty() && !exclusive.contains(&used.base)) {
        let overlaps = |other: &Use| other.base == used.base && other.overlaps(used);
        found.extend(
            users.of(&used.base).iter().filter(|id| bases(id).iter().any(overlaps)).cloned(),
        );
    }
    found
}
