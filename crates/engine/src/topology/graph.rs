//! Who is stacked on whom. Nothing here recurses, so no topology can exhaust the stack.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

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

/// An index of who stands directly on each resource of one topology. Clones share it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Users {
    all: Arc<HashMap<Id, Arc<[Id]>>>,
    /// The entries that have changed since `all` was made, so that one change need not copy that.
    recent: HashMap<Id, Arc<[Id]>>,
}

impl Users {
    const MOST_RECENT: usize = 128;

    pub(crate) fn index(topology: &Topology) -> Self {
        Self::default().edited(&Topology::default(), topology, topology.resources.keys())
    }

    /// The index of `after`, which differs in `ids` from `before`, whose index this is.
    pub(crate) fn edited<'a>(
        &self,
        before: &Topology,
        after: &Topology,
        ids: impl IntoIterator<Item = &'a Id>,
    ) -> Self {
        let mut edits = HashMap::<&Id, BTreeMap<&Id, bool>>::new();
        for id in ids {
            for (topology, is_user) in [(before, false), (after, true)] {
                for used in topology.resources.get(id).map_or(&[][..], Resource::bases) {
                    edits.entry(&used.base).or_default().insert(id, is_user);
                }
            }
        }
        let mut next = self.clone();
        for (base, edits) in edits {
            let mut users = self.of(base).to_vec();
            for (id, is_user) in edits {
                match (users.binary_search(id), is_user) {
                    (Err(place), true) => users.insert(place, id.clone()),
                    (Ok(place), false) => drop(users.remove(place)),
                    _ => {}
                }
            }
            next.recent.insert(base.clone(), users.into());
        }
        if next.recent.len() > Self::MOST_RECENT {
            let all = Arc::make_mut(&mut next.all);
            all.extend(std::mem::take(&mut next.recent));
            all.retain(|_, users| !users.is_empty());
        }
        next
    }

    pub(crate) fn of(&self, id: &Id) -> &[Id] {
        self.recent.get(id).or_else(|| self.all.get(id)).map_or(&[], |users| users)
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::topology::examples::{any_topology, seeded};

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn an_edited_index_has_the_users_of_the_new_topology(a in any_topology(), b in any_topology()) {
            let ids: BTreeSet<_> = a.resources.keys().chain(b.resources.keys()).collect();
            let differing = ids.iter().copied().filter(|id| a.resources.get(id) != b.resources.get(id));
            let (edited, expected) = (Users::index(&a).edited(&a, &b, differing), b.users());
            for id in ids {
                prop_assert!(edited.of(id).iter().eq(expected.get(id).into_iter().flatten().copied()));
            }
        }
    }
}
