//! From SPDK's names to our resources, and back.
//!
//! A bdev has the same name on both sides, except that SPDK calls a volume by its UUID, with
//! `STORE/VOLUME` as an alias. A volume that is made here gets a bdev named as that alias. The bdev
//! keeps its name when the volume is renamed, so such a name is never shown and never looked up.

use control_api::status::{BdevKindStatus, BdevStatus};
use control_api::text::{closest, quoted};
use engine::topology::{Id, Name, Problem};
use lvol::Description;
use resources::bdev::lvol::LvolSpec;
use resources::pool::OpenPool;
use resources::section;
use rpc::Error;
use rustix::io::Errno;

use super::{Draft, examine, refusal};

/// A volume or snapshot in a pool that runs.
#[derive(Clone)]
pub(super) struct Lvol {
    pub(super) store: Id,
    pub(super) it: Description,
    pub(super) bdev: Option<Id>,
}

impl Lvol {
    pub(super) fn alias(&self) -> String {
        alias(&self.store.name, &self.it.name)
    }

    pub(super) fn is_snapshot(&self) -> bool {
        self.it.provisioning.is_none()
    }
}

pub(super) fn alias(store: &Name, volume: &str) -> String {
    format!("{}/{volume}", store.as_str())
}

pub(super) fn no_such(what: &str, name: &str, remedy: &str) -> Error {
    let cause = format!("there is no {what} named {}", quoted(name));
    refusal(Errno::NODEV, Problem::new(cause, remedy))
}

impl Draft<'_> {
    /// Looks at a pool, if it runs.
    pub(super) fn with_pool<T>(&self, id: &Id, look: impl FnOnce(&lvol::Pool) -> T) -> Option<T> {
        Some(look(&self.engine?.instance(id)?.downcast::<OpenPool>()?.pool))
    }

    pub(super) fn volumes(&self) -> &[Lvol] {
        self.volumes.get_or_init(|| {
            let specs = self.each(section::BDEV).filter_map(|(id, _)| Some((self.place(id)?, id)));
            let bdevs: std::collections::BTreeMap<_, _> = specs.collect();
            let in_pool = |(store, _): (&Id, _)| {
                let lvol = |volume: lvol::Volume| {
                    let it = volume.describe();
                    let bdev = bdevs.get(&(&store.name, &it.name)).map(|&id| id.clone());
                    Lvol { store: store.clone(), it, bdev }
                };
                self.with_pool(store, |pool| Vec::from_iter(pool.volumes().into_iter().map(lvol)))
            };
            self.each(section::POOL).filter_map(in_pool).flatten().collect()
        })
    }

    /// The pool and the volume that a bdev stands for.
    pub(super) fn place<'a>(&'a self, id: &'a Id) -> Option<(&'a Name, &'a str)> {
        let spec = self.topology.resources.get(id)?.spec::<LvolSpec>()?;
        Some((&spec.pool, spec.volume_name(id)))
    }

    pub(super) fn alias(&self, id: &Id) -> Option<String> {
        self.place(id).map(|(store, volume)| alias(store, volume))
    }

    fn is_nameless(&self, id: &Id) -> bool {
        self.place(id).is_some_and(|(store, _)| id.name.as_str().starts_with(&alias(store, "")))
    }

    /// A bdev's UUID, which is made from its name if it stores none.
    pub(super) fn uuid(&self, id: &Id) -> String {
        let stored = self.place(id).and_then(|_| match self.status::<BdevStatus>(id)?.kind {
            BdevKindStatus::Lvol(volume) => volume.uuid,
            _ => None,
        });
        stored.unwrap_or_else(|| format!("00000000-0000-8000-8000-{:012x}", id.name.fingerprint()))
    }

    /// A bdev's name as SPDK would give it.
    pub(super) fn spdk_name(&self, id: &Id) -> String {
        if self.is_nameless(id) { self.uuid(id) } else { id.name.as_str().to_owned() }
    }

    /// A name for a bdev that holds in another daemon too.
    pub(super) fn portable_name(&self, id: &Id) -> String {
        let alias = self.alias(id).filter(|_| self.is_nameless(id));
        alias.unwrap_or_else(|| id.name.as_str().to_owned())
    }

    /// The bdev with this name, alias or UUID.
    pub(super) fn bdev(&self, name: &str) -> Result<Id, Error> {
        let ids = || self.each(section::BDEV).map(|(id, _)| id);
        let found = (ids().find(|id| id.name.as_str() == name && !self.is_nameless(id)))
            .or_else(|| ids().find(|id| self.alias(id).is_some_and(|alias| alias == name)))
            .or_else(|| ids().find(|id| self.uuid(id).eq_ignore_ascii_case(name)))
            .or_else(|| self.uuids.get(&name.to_ascii_lowercase()).filter(|id| self.has(id)));
        found.cloned().ok_or_else(|| {
            let known: Vec<_> = ids().map(|id| self.portable_name(id)).collect();
            let stored = || ids().find_map(|id| examine::unopened(self, id));
            let remedy = match closest(name, known.iter().map(String::as_str)) {
                Some(meant) => format!("did you mean {meant:?}?"),
                None => stored().unwrap_or_else(|| "see bdev_get_bdevs".to_owned()),
            };
            no_such("bdev", name, &remedy)
        })
    }

    /// The bdev with this name, alias or UUID, if it is of this kind.
    pub(super) fn bdev_of_kind(&self, name: &str, kind: &str) -> Result<Id, Error> {
        let id = self.bdev(name)?;
        match self.topology.resources[&id].kind().unwrap_or_default() {
            actual if actual == kind => Ok(id),
            actual => Err(no_such(&format!("{kind} bdev"), name, &format!("its kind is {actual}"))),
        }
    }

    /// The volume with this alias or UUID, or behind the bdev of this name.
    pub(super) fn volume(&self, name: &str) -> Result<Lvol, Error> {
        let bdev = self.bdev(name).ok();
        let is_named = |volume: &&Lvol| match &bdev {
            Some(_) => volume.bdev == bdev,
            None => volume.alias() == name || volume.it.uuid.to_string() == name,
        };
        let found = self.volumes().iter().find(is_named).cloned();
        found.ok_or_else(|| no_such("volume", name, "give its UUID, or STORE/VOLUME"))
    }

    pub(super) fn store_uuid(&self, store: &Id) -> Option<String> {
        self.with_pool(store, |pool| pool.uuid().to_string())
    }

    /// The store with this name or UUID, if either is given.
    pub(super) fn store(
        &self,
        name: Option<&str>,
        uuid: Option<&str>,
    ) -> Result<Option<Id>, Error> {
        let Some(given) = name.or(uuid) else { return Ok(None) };
        let is_meant = |id: &&Id| {
            name.is_none_or(|name| id.name.as_str() == name)
                && uuid.is_none_or(|uuid| self.store_uuid(id) == Some(uuid.to_ascii_lowercase()))
        };
        let found = self.each(section::POOL).map(|(id, _)| id).find(is_meant).cloned();
        let remedy = "see bdev_lvol_get_lvstores; bdev_lvol_create_lvstore also opens a store";
        found.map(Some).ok_or_else(|| no_such("volume store", given, remedy))
    }
}
