//! A spec of any kind.

use std::any::Any;
use std::ops::Deref;
use std::sync::Arc;

use super::plan::differences;
use super::spec::{Folder, Table};
use super::{Id, Problems};
use crate::resources::{Definition, Kind};

#[derive(Clone, Debug)]
pub(crate) struct Resource {
    kind: &'static Kind,
    definition: Arc<dyn Definition>,
}

impl Resource {
    pub(crate) fn read(id: &Id, table: &Table, folder: Folder) -> Result<Self, Problems> {
        let read = || -> Result<Self, Problems> {
            let kind = id.section.family().kind_of(table)?;
            let definition = kind.read(table, folder)?;
            definition.socket().map_or(Ok(()), |socket| socket.check())?;
            definition.check()?;
            Ok(Self { kind, definition })
        };
        read().map_err(|problems| problems.of(id))
    }

    pub(crate) fn write(&self) -> Table {
        let kind = self.kind().map(|kind| ("kind".to_owned(), kind.into()));
        kind.into_iter().chain(self.definition.write()).collect()
    }

    /// The value of its `kind` key, if it has one.
    pub(crate) fn kind(&self) -> Option<&'static str> {
        Some(self.kind.name).filter(|name| !name.is_empty())
    }

    /// The spec, if it is of this type.
    pub(crate) fn spec<D: Definition>(&self) -> Option<&D> {
        (&*self.definition as &dyn Any).downcast_ref()
    }

    /// Puts another spec of the same kind in its place.
    pub(crate) fn respecify(&mut self, spec: impl Definition) {
        self.definition = Arc::new(spec);
    }

    /// See [`Definition::carry_over`].
    pub(crate) fn follow(&mut self, before: &Self) {
        if let Some(definition) = self.definition.carry_over(before) {
            self.definition = definition;
        }
    }

    pub(crate) fn differs_only_in(&self, other: &Self, keys: &[&str]) -> bool {
        differences(&self.write(), &other.write()).iter().all(|key| keys.contains(&key.as_str()))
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
    type Target = dyn Definition;

    fn deref(&self) -> &Self::Target {
        &*self.definition
    }
}

impl PartialEq for Resource {
    fn eq(&self, other: &Self) -> bool {
        self.write() == other.write() && self.implied() == other.implied()
    }
}
