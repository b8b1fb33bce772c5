//! A spec of any kind.

use std::any::Any;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use serde_json::Value as Json;

use super::plan::differences;
use super::spec::{Folder, Table};
use super::{Id, Problems};
use crate::state::JsonText;
use crate::{Kind, Registry, ResourceSpec, Use};

/// One resource's spec. Clones share it.
#[derive(Clone, Debug)]
pub struct Resource(Arc<Inner>);

/// Every change looks at every resource, so what it asks of each is worked out once.
#[derive(Debug)]
struct Inner {
    kind: Kind,
    spec: Arc<dyn ResourceSpec>,
    bases: Vec<Use>,
    path: Option<PathBuf>,
    keys: Table,
    derived_config: Json,
    text: OnceLock<String>,
}

impl Resource {
    /// Reads and checks the keys of the resource `id`.
    pub fn read(
        registry: &Registry,
        id: &Id,
        table: &Table,
        folder: Folder,
    ) -> Result<Self, Problems> {
        let read = || -> Result<Self, Problems> {
            let kind = registry.entry(id.section)?.kind_of(table)?;
            let spec = kind.read(table, folder)?;
            spec.socket().map_or(Ok(()), |socket| socket.check())?;
            spec.check()?;
            Ok(Self::new(*kind, spec))
        };
        read().map_err(|problems| problems.of(id))
    }

    fn new(kind: Kind, spec: Arc<dyn ResourceSpec>) -> Self {
        let name = (!kind.name.is_empty()).then(|| ("kind".to_owned(), kind.name.into()));
        let keys = name.into_iter().chain(spec.write()).collect();
        let (bases, derived_config) = (spec.uses(), spec.derived_config());
        let path = spec.claim().map(|claim| claim.path.to_owned());
        Self(Arc::new(Inner {
            kind,
            spec,
            bases,
            path,
            keys,
            derived_config,
            text: OnceLock::new(),
        }))
    }

    /// The keys that differ from their defaults.
    pub fn keys(&self) -> &Table {
        &self.0.keys
    }

    /// A copy of [`Self::keys`].
    pub fn write(&self) -> Table {
        self.0.keys.clone()
    }

    /// The keys as JSON, indented for their place in a topology.
    pub(crate) fn text(&self) -> &str {
        self.0.text.get_or_init(|| JsonText::entry(&self.write().into()))
    }

    /// What [`ResourceSpec::uses`] returns, without the cost of a call.
    pub fn bases(&self) -> &[Use] {
        &self.0.bases
    }

    /// The path of its [claim](ResourceSpec::claim), without the cost of a call.
    pub fn path(&self) -> Option<&Path> {
        self.0.path.as_deref()
    }

    /// The value of the `kind` key, if the resource has one.
    pub fn kind(&self) -> Option<&'static str> {
        Some(self.0.kind.name).filter(|name| !name.is_empty())
    }

    /// The spec, if it is of this type.
    pub fn spec<D: ResourceSpec>(&self) -> Option<&D> {
        (&*self.0.spec as &dyn Any).downcast_ref()
    }

    /// Replaces the spec with another of the same kind.
    pub fn respecify(&mut self, spec: impl ResourceSpec) {
        *self = Self::new(self.0.kind, Arc::new(spec));
    }

    /// See [`ResourceSpec::inherit_defaults`].
    pub(crate) fn follow(&mut self, before: &Self) {
        if let Some(spec) = self.0.spec.inherit_defaults(before) {
            *self = Self::new(self.0.kind, spec);
        }
    }

    /// Whether the two specs are equal apart from `keys`.
    pub fn differs_only_in(&self, other: &Self, keys: &[&str]) -> bool {
        differences(self.keys(), other.keys()).iter().all(|key| keys.contains(&key.as_str()))
    }

    /// Whether `next` differs only in keys that change while the resource runs.
    pub(super) fn can_update_to(&self, next: &Self) -> bool {
        self.differs_only_in(
            next,
            &[self.live_keys(), &["socket_group", "socket_mode", "cores"]].concat(),
        )
    }
}

impl Deref for Resource {
    type Target = dyn ResourceSpec;

    fn deref(&self) -> &Self::Target {
        &*self.0.spec
    }
}

impl PartialEq for Resource {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
            || self.0.keys == other.0.keys && self.0.derived_config == other.0.derived_config
    }
}
