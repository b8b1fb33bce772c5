//! Who is stacked on whom. Nothing here recurses, so no topology can exhaust the stack.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{Id, Resource, Topology};
use crate::resource::Use;

impl Topology {
    /// The resources, each after those it uses. Any on or above a cycle are left out.
    pub fn bottom_up(&self) -> Vec<(&Id, &Resource)> {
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
    pub fn users(&self) -> BTreeMap<Id, Vec<&Id>> {
        let mut users: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (id, resource) in &self.resources {
            for used in resource.bases() {
                users.entry(used.base.clone()).or_default().push(id);
            }
        }
        users
    }

    /// `ids` and everything under them.
    pub fn with_bases(&self, ids: &BTreeSet<Id>) -> BTreeSet<Id> {
        self.descend(ids, |_| true)
    }

    /// The part that is `id` and everything under it.
    pub fn stack(&self, id: &Id) -> Self {
        self.part(&self.with_bases(&[id.clone()].into()))
    }

    /// `ids` and everything that they cannot run without.
    pub fn with_needs(&self, ids: &BTreeSet<Id>) -> BTreeSet<Id> {
        self.descend(ids, |used| !used.optional)
    }

    /// `ids` and the bdevs whose bytes they use. A volume has none of its pool's to itself.
    pub fn with_storage(&self, ids: &BTreeSet<Id>) -> BTreeSet<Id> {
        self.descend(ids, |used| !used.bytes.is_empty())
    }

    /// Whether some of what `id` stores is gone after a restart.
    pub fn is_volatile(&self, id: &Id) -> bool {
        let below = self.with_bases(&[id.clone()].into());
        below.iter().filter_map(|id| self.resources.get(id)).any(|base| base.is_volatile())
    }

    fn descend(&self, ids: &BTreeSet<Id>, follow: fn(&Use) -> bool) -> BTreeSet<Id> {
        reach(ids, |id| {
            let uses = self.resources.get(id).map_or(&[][..], Resource::bases);
            uses.iter().filter(|used| follow(used)).map(|used| used.base.clone()).collect()
        })
    }

    /// `ids` and everything above them.
    pub fn with_users(&self, ids: &BTreeSet<Id>) -> BTreeSet<Id> {
        if ids.is_empty() { BTreeSet::new() } else { Users::index(self).above(ids) }
    }
}

/// An index of who stands directly on each resource of one topology.
#[derive(Debug, Default)]
pub(crate) struct Users(HashMap<Id, Vec<Id>>);

impl Users {
    pub(crate) fn index(topology: &Topology) -> Self {
        let mut users = HashMap::<_, Vec<_>>::new();
        for (id, resource) in &topology.resources {
            for used in resource.bases() {
                users.entry(used.base.clone()).or_default().push(id.clone());
            }
        }
        Self(users)
    }

    pub(crate) fn of(&self, id: &Id) -> &[Id] {
        self.0.get(id).map_or(&[], Vec::as_slice)
    }

    /// `ids` and everything above them.
    pub(crate) fn above(&self, ids: &BTreeSet<Id>) -> BTreeSet<Id> {
        reach(ids, |id| self.of(id).to_vec())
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
