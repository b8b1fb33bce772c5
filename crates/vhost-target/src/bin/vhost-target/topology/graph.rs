//! Who is stacked on whom. Nothing here recurses, so no topology can exhaust the stack.

use std::collections::{BTreeMap, BTreeSet};

use super::{Id, Resource, Topology};
use crate::resources::Use;

impl Topology {
    /// The resources, each after those it uses. Any on or above a cycle are left out.
    pub(crate) fn bottom_up(&self) -> Vec<(&Id, &Resource)> {
        let users = self.users();
        let mut waiting: BTreeMap<&Id, usize> = BTreeMap::new();
        for (_, users) in users.iter().filter(|(base, _)| self.resources.contains_key(base)) {
            users.iter().for_each(|user| *waiting.entry(user).or_default() += 1);
        }
        let mut order: Vec<_> =
            self.resources.iter().filter(|(id, _)| !waiting.contains_key(id)).collect();
        let mut next = 0;
        while let Some(&(id, _)) = order.get(next) {
            for &user in users.get(id).into_iter().flatten() {
                if *waiting.entry(user).and_modify(|bases| *bases -= 1).or_default() == 0 {
                    order.push((user, &self.resources[user]));
                }
            }
            next += 1;
        }
        order
    }

    /// For each base in use, those that use it directly.
    pub(crate) fn users(&self) -> BTreeMap<Id, Vec<&Id>> {
        let mut users: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (id, resource) in &self.resources {
            resource
                .uses()
                .into_iter()
                .for_each(|used| users.entry(used.base).or_default().push(id));
        }
        users
    }

    /// `ids` and everything under them.
    pub(crate) fn with_bases(&self, ids: &BTreeSet<Id>) -> BTreeSet<Id> {
        self.descend(ids, |_| true)
    }

    /// The part that is `id` and everything under it.
    pub(crate) fn stack(&self, id: &Id) -> Self {
        let ids = self.with_bases(&[id.clone()].into());
        let found =
            ids.into_iter().filter_map(|id| Some((id.clone(), self.resources.get(&id)?.clone())));
        Self { resources: found.collect(), ..Self::default() }
    }

    /// `ids` and everything that they cannot run without.
    pub(crate) fn with_needs(&self, ids: &BTreeSet<Id>) -> BTreeSet<Id> {
        self.descend(ids, |used| !used.optional)
    }

    /// `ids` and the bdevs whose bytes they use. A volume has none of its pool's to itself.
    pub(crate) fn with_storage(&self, ids: &BTreeSet<Id>) -> BTreeSet<Id> {
        self.descend(ids, |used| !used.bytes.is_empty())
    }

    /// Whether some of what `id` stores is gone after a restart.
    pub(crate) fn is_volatile(&self, id: &Id) -> bool {
        let below = self.with_bases(&[id.clone()].into());
        below.iter().filter_map(|id| self.resources.get(id)).any(|base| base.is_volatile())
    }

    /// Whether `id` is remote, and the tops of all stacks on it can run without it.
    pub(crate) fn is_optional_remote(&self, id: &Id) -> bool {
        self.resources.get(id).is_some_and(|resource| resource.can_start_unreachable()) && {
            let (users, mut tops) = (self.users(), self.with_users(&[id.clone()].into()));
            tops.retain(|id| !users.contains_key(id));
            !self.with_needs(&tops).contains(id)
        }
    }

    fn descend(&self, ids: &BTreeSet<Id>, follow: fn(&Use) -> bool) -> BTreeSet<Id> {
        reach(ids, |id| {
            let uses = self.resources.get(id).map(|resource| resource.uses()).unwrap_or_default();
            uses.into_iter().filter(follow).map(|used| used.base).collect()
        })
    }

    /// `ids` and everything above them.
    pub(crate) fn with_users(&self, ids: &BTreeSet<Id>) -> BTreeSet<Id> {
        let users = self.users();
        reach(ids, |id| users.get(id).into_iter().flatten().map(|&user| user.clone()).collect())
    }
}

fn reach(start: &BTreeSet<Id>, neighbours: impl Fn(&Id) -> Vec<Id>) -> BTreeSet<Id> {
    let mut reached = start.clone();
    let mut pending: Vec<_> = start.iter().cloned().collect();
    while let Some(id) = pending.pop() {
        pending.extend(neighbours(&id).into_iter().filter(|next| reached.insert(next.clone())));
    }
    reached
}
