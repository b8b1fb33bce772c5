//! From the name that a command was given to a volume, without a look at the pool's other volumes.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use control_api::text::{closest, list, quoted};
use engine::topology::{Id, Name, Problem};
use engine::{Declared, Engine, Session};
use lvol::Volume;

use super::OpenPool;
use super::handle::PoolHandle;
use crate::bdev::lvol::{LvolSpec, OpenVolume};
use crate::section;

/// The pools that a command may mean. It holds none of them, so it delays no pool's stop.
pub(super) struct Pools<'a> {
    engine: &'a Engine,
    pub(super) declared: Arc<Declared>,
    chosen: Option<Id>,
}

/// A volume that exists.
pub(super) struct Found {
    pub(super) volume: Volume,
    /// Declared after `volume`, which keeps the pool open too.
    pub(super) pool: PoolHandle,
    pub(super) pool_id: Id,
    pub(super) name: String,
    /// The bdev that is declared for the volume.
    pub(super) bdev: Option<Id>,
}

/// What a method keeps others from while it works on a volume.
#[derive(Clone, Copy)]
pub(super) enum Lock {
    /// The pool stays as it is declared, and other methods go on using it.
    Shared,
    /// No other method or change uses the pool or the volume's bdev.
    Exclusive,
}

/// The pool `id`, if it runs.
pub(super) fn running_pool(engine: &Engine, id: &Id) -> Result<PoolHandle, Problem> {
    let pool = engine.instance(id).and_then(|it| Some(it.downcast::<OpenPool>()?.handle.clone()));
    pool.ok_or_else(|| engine.why_not_running(id).of(id))
}

/// Finds a volume, and locks it as `lock` says.
pub(super) fn find_locked(
    session: &mut Session,
    pool: Option<&str>,
    name: &str,
    lock: Lock,
) -> Result<Found, Problem> {
    let mut locked = None;
    loop {
        let found = Pools::of(session, pool)?.find(name)?;
        let wanted = (found.pool_id.clone(), found.bdev.clone());
        if locked.replace(wanted.clone()) == Some(wanted.clone()) {
            return Ok(found);
        }
        // The pool's stop waits for `found`, and the name may mean another volume after the wait.
        drop(found);
        match lock {
            Lock::Shared => session.lock_shared([wanted.0])?,
            Lock::Exclusive => session.lock([wanted.0].into_iter().chain(wanted.1))?,
        }
    }
}

impl<'a> Pools<'a> {
    /// All that run, or the one that is `chosen`.
    pub(super) fn of(engine: &'a Engine, chosen: Option<&str>) -> Result<Self, Problem> {
        let declared = engine.declared();
        let chosen = chosen.map(Name::new).transpose()?.map(|name| section::POOL.id(&name));
        if let Some(id) = &chosen {
            declared.topology.find(id)?;
            running_pool(engine, id)?;
        }
        Ok(Self { engine, declared, chosen })
    }

    pub(super) fn each(&self) -> impl Iterator<Item = (&Id, PoolHandle)> {
        let ids = self.declared.topology.section(section::POOL).map(|(id, _)| id);
        let ids = ids.filter(|id| self.chosen.as_ref().is_none_or(|chosen| chosen == *id));
        ids.filter_map(|id| Some((id, running_pool(self.engine, id).ok()?)))
    }

    /// The name of the volume that the bdev `id` serves now.
    fn served_name(&self, id: &Id) -> Option<String> {
        self.engine.instance(id)?.downcast().and_then(OpenVolume::name)
    }

    /// The bdevs that name a volume of `pool` and serve none, by that name: they have failed, are
    /// starting, or stand for a damaged volume. This looks at every bdev.
    pub(super) fn idle_bdevs(&self, pool: &Id) -> HashMap<&str, &Id> {
        let specs = self.declared.topology.section(section::BDEV);
        let specs = specs.filter_map(|(id, resource)| Some((id, resource.spec::<LvolSpec>()?)));
        let idle = specs.filter(|(id, it)| it.pool == pool.name && self.served_name(id).is_none());
        idle.map(|(id, spec)| (spec.volume_name(id), id)).collect()
    }

    fn find_in(&self, pool_id: &Id, pool: PoolHandle, name: &str) -> Option<Found> {
        let volume = pool.volume(name).ok()?;
        let bdev = pool.server_of(&volume).or_else(|| {
            let may_be_idle = !self.engine.is_all_running() || volume.describe().damage.is_some();
            may_be_idle.then(|| self.idle_bdevs(pool_id).remove(name).cloned())?
        });
        Some(Found { volume, pool, pool_id: pool_id.clone(), name: name.to_owned(), bdev })
    }

    /// The volume that the bdev `name` stands for.
    fn find_by_bdev(&self, name: &str) -> Option<Found> {
        let id = section::BDEV.id(&Name::new(name).ok()?);
        let spec = self.declared.topology.resources.get(&id)?.spec::<LvolSpec>()?;
        let volume = self.served_name(&id).unwrap_or_else(|| spec.volume_name(&id).to_owned());
        let pool_id = section::POOL.id(&spec.pool);
        let found = self.find_in(&pool_id, running_pool(self.engine, &pool_id).ok()?, &volume)?;
        (found.bdev == Some(id)).then_some(found)
    }

    /// `name` is a volume's or, unless a pool was chosen, a bdev's. It must mean only one.
    pub(super) fn find(&self, name: &str) -> Result<Found, Problem> {
        let by_bdev = self.chosen.is_none().then(|| self.find_by_bdev(name)).flatten();
        let by_name = self.each().filter_map(|(id, pool)| self.find_in(id, pool, name));
        let mut found = by_bdev.filter(|found| found.name != name).into_iter().chain(by_name);
        match (found.next(), found.next()) {
            (Some(only), None) => Ok(only),
            (Some(first), Some(second)) => {
                let cause = format!("{} may mean {}", quoted(name), list([first, second]));
                Err(Problem::new(cause, "give the volume's own name, and --pool"))
            }
            (None, _) => {
                let names_in =
                    |pool: PoolHandle| Vec::from_iter(pool.volumes().iter().map(Volume::name));
                let names: Vec<_> = self.each().flat_map(|(_, pool)| names_in(pool)).collect();
                let remedy = closest(name, names.iter().map(String::as_str))
                    .map_or("see `lvol list`".to_owned(), |name| format!("did you mean {name:?}?"));
                Err(Problem::new(format_args!("there is no volume named {}", quoted(name)), remedy))
            }
        }
    }

    /// [Finds](Self::find) a volume that goes with `first`, and so must be in its pool.
    pub(super) fn find_beside(&self, first: &Found, name: &str) -> Result<Found, Problem> {
        let found = self.find(name)?;
        if found.pool_id != first.pool_id {
            let cause = format!("{first} and {found} are in different pools");
            return Err(Problem::new(cause, "name volumes of one pool"));
        }
        Ok(found)
    }
}

impl fmt::Display for Found {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "volume {}/{}", self.pool_id.name.as_str(), self.name)
    }
}
