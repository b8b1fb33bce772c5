//! From the name that a command was given to a volume.

use crate::section;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use lvol::Pool;

use super::OpenPool;
use crate::Instance;
use crate::bdev::lvol::{LvolSpec, OpenVolume};
use control_api::text::{closest, list, quoted};
use engine::Engine;
use engine::topology::{Id, Name, Problem, Topology};

/// The pools that a command may mean.
pub(super) struct Pools {
    pub(super) topology: Topology,
    /// They cannot stop while they are held here.
    running: BTreeMap<Name, Arc<Instance>>,
    is_chosen: bool,
    /// The names of the volumes that running bdevs have.
    served: BTreeMap<Id, String>,
}

/// A volume that exists.
pub(super) struct Found {
    pub(super) pool: Pool,
    pub(super) pool_name: Name,
    pub(super) name: String,
    /// The bdev that is declared for it.
    pub(super) bdev: Option<Id>,
}

impl Pools {
    /// All that run, or the one that is `chosen`.
    pub(super) fn of(engine: &Engine, chosen: Option<&str>) -> Result<Self, Problem> {
        let topology = engine.declared().topology.clone();
        let chosen = chosen.map(Name::new).transpose()?.map(|name| section::POOL.id(&name));
        if let Some(id) = &chosen {
            topology.find(id)?;
            engine
                .instance(id)
                .ok_or_else(|| Problem::new("it has failed", "see `status`").of(id))?;
        }
        let is_meant =
            |id: &&Id| chosen.as_ref().map_or(id.section == section::POOL, |it| it == *id);
        let ids = topology.resources.keys().filter(is_meant);
        let running = ids.filter_map(|id| Some((id.name.clone(), engine.instance(id)?))).collect();
        let name_of = |id: &Id| {
            Some((id.clone(), engine.instance(id)?.downcast().and_then(OpenVolume::name)?))
        };
        let served = topology.resources.keys().filter_map(name_of).collect();
        Ok(Self { running, is_chosen: chosen.is_some(), served, topology })
    }

    pub(super) fn each(&self) -> impl Iterator<Item = (&Name, &Pool)> {
        self.running.iter().filter_map(|(name, it)| Some((name, &it.downcast::<OpenPool>()?.pool)))
    }

    /// The bdevs that stand for volumes, by pool and volume.
    pub(super) fn bdevs(&self) -> BTreeMap<(&Name, &str), &Id> {
        let specs = self.topology.resources.iter();
        let specs = specs.filter_map(|(id, resource)| Some((id, resource.spec::<LvolSpec>()?)));
        let mut specs = Vec::from_iter(specs);
        // A bdev that serves a volume comes later, and so replaces one that merely names it.
        specs.sort_by_key(|(id, _)| self.served.contains_key(id));
        let places = specs.into_iter().map(|(id, spec)| {
            ((&spec.pool, self.served.get(id).map_or(spec.volume_name(id), String::as_str)), id)
        });
        places.collect()
    }

    /// `name` is a volume's or, unless a pool was chosen, a bdev's. It must mean only one.
    pub(super) fn find(&self, name: &str) -> Result<Found, Problem> {
        let bdevs = self.bdevs();
        let by_bdev = bdevs.iter().filter(|(_, id)| !self.is_chosen && id.name.as_str() == name);
        let mut meant: BTreeSet<_> = by_bdev.map(|(&volume, _)| volume).collect();
        meant.extend(self.each().map(|(pool, _)| (pool, name)));
        let mut found = meant.into_iter().filter_map(|(pool_name, name)| {
            let (_, pool) = self.each().find(|(other, _)| *other == pool_name)?;
            pool.volume(name).ok()?;
            let bdev = bdevs.get(&(pool_name, name)).map(|&id| id.clone());
            Some(Found {
                pool: pool.clone(),
                pool_name: pool_name.clone(),
                name: name.into(),
                bdev,
            })
        });
        match (found.next(), found.next()) {
            (Some(only), None) => Ok(only),
            (Some(first), Some(second)) => {
                let cause = format!("{} may mean {}", quoted(name), list([first, second]));
                Err(Problem::new(cause, "give the volume's own name, and --pool"))
            }
            (None, _) => {
                let volumes = self.each().flat_map(|(_, pool)| pool.volumes());
                let names: Vec<_> = volumes.map(|volume| volume.describe().name).collect();
                let remedy = closest(name, names.iter().map(String::as_str))
                    .map_or("see `lvol list`".to_owned(), |name| format!("did you mean {name:?}?"));
                Err(Problem::new(format_args!("there is no volume named {}", quoted(name)), remedy))
            }
        }
    }

    /// The same, for a volume that goes with `first`, and so is in its pool.
    pub(super) fn find_beside(&self, first: &Found, name: &str) -> Result<Found, Problem> {
        match self.find(name) {
            Ok(found) if found.pool_name == first.pool_name => Ok(found),
            Ok(found) => {
                let cause = format!("{first} and {found} are in different pools");
                Err(Problem::new(cause, "name volumes of one pool"))
            }
            Err(problem) => Err(problem),
        }
    }
}

impl std::fmt::Display for Found {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "volume {}/{}", self.pool_name.as_str(), self.name)
    }
}
