//! Which volume a bdev stands for. A bdev is pinned to its volume's UUID, since names can move.

use lvol::{Pool, Volume};
use serde::{Deserialize, Serialize};

use super::{LvolSpec, provisioning};
use crate::{Context, StartOptions};
use engine::topology::Problem;

/// How many of its volume's names a bdev remembers.
const NAMES: usize = 8;

#[derive(Deserialize, Serialize)]
struct Pin {
    volume_uuid: String,
    /// The names by which the bdev has been declared with that volume. The last is the present one.
    names: Vec<String>,
}

pub(super) enum Choice {
    Found(Volume),
    Created(Volume),
    /// The volume may be a damaged one that has lost its name, and so must not be made afresh.
    Nameless,
}

impl LvolSpec {
    pub(super) fn choose(&self, pool: &Pool, cx: &Context) -> Result<Choice, Problem> {
        let StartOptions { is_volatile, adopt, .. } = cx.options;
        let name = self.volume_name(cx.id);
        // The pin holds whichever pool is named, since that key may be the one that is mistyped.
        let pin = cx.pins.get::<Pin>(cx.id).filter(|_| !is_volatile);
        let named = pool.volume(name).ok();
        // A name that the bdev has never had asks for another volume on purpose.
        let Some(own) = pin.as_ref().filter(|pin| !adopt && pin.names.iter().any(|it| it == name))
        else {
            let create = || self.create(pool, cx, pin.is_some());
            return named.map_or_else(create, |volume| Ok(Choice::Found(volume)));
        };

        let is_own = |volume: &Volume| volume.uuid().to_string() == own.volume_uuid;
        let is_present_name = own.names.last().is_some_and(|last| last == name);
        let pinned = own.volume_uuid.parse().ok().and_then(|uuid| pool.volume_by_uuid(uuid));
        match (named, pinned) {
            (Some(volume), _) if is_own(&volume) => Ok(Choice::Found(volume)),
            (named, Some(renamed)) if named.is_none() || is_present_name => {
                Ok(Choice::Found(renamed))
            }
            (None, _) => self.create(pool, cx, true),
            (Some(_), renamed) => {
                let pool = self.pool.as_str();
                let cause =
                    format!("{name:?} in pool {pool:?} is not the volume that this bdev had");
                let safe = match renamed {
                    Some(volume) => format!("name its own, {:?}", volume.name()),
                    None => "correct the pool, or put its storage back".to_owned(),
                };
                let remedy =
                    format!("{safe}, or give --adopt with the bdev's name if this one is meant");
                Err(Problem::new(cause, remedy))
            }
        }
    }

    fn create(&self, pool: &Pool, cx: &Context, is_pinned: bool) -> Result<Choice, Problem> {
        let (name, options) = (self.volume_name(cx.id), cx.options);
        let is_forced = options.force || options.erase;
        if !is_forced && pool.has_nameless_volumes() {
            return Ok(Choice::Nameless);
        }
        let is_known = options.is_known || is_pinned;
        let remedy = match self.size {
            Some(size) if is_forced || options.is_on_erased || options.may_create && !is_known => {
                let how = provisioning(self.thick.unwrap_or(false));
                let created = pool.create(name, size.0, how).map(Choice::Created);
                return created.map_err(|error| crate::pool::pool_problem(error).under("size"));
            }
            None if !is_known => "correct its name, or give a size to have it created",
            _ if !is_pinned => {
                "correct its name or its pool. A renamed bdev needs the key `volume`"
            }
            _ => "correct its name or its pool, or delete this bdev",
        };
        let cause = format!("pool {:?} has no volume {name:?}", self.pool.as_str());
        Err(Problem::new(cause, remedy))
    }

    pub(super) fn pin(&self, volume: &Volume, cx: &Context) {
        let (uuid, name) = (volume.uuid(), self.volume_name(cx.id));
        let before = cx.pins.get::<Pin>(cx.id).filter(|pin| pin.volume_uuid == uuid.to_string());
        let mut names = before.map(|pin| pin.names).unwrap_or_default();
        names.retain(|former| former != name);
        names.push(name.to_owned());
        names.drain(..names.len().saturating_sub(NAMES));
        // A damaged volume may have lost its identity.
        if !uuid.is_nil() {
            cx.pin(Pin { volume_uuid: uuid.to_string(), names });
        }
    }
}
