//! `[pool.NAME]`: a pool of volumes on a bdev.

mod handle;
pub mod image;
mod inflate;
mod lookup;
pub mod methods;
mod open;

use std::sync::Arc;

use control_api::status::{Details, PoolStatus, PoolUsage};
use lvol::{Error, Pool, Volume};
use serde_json::Value as Json;

use self::handle::PoolHandle;
pub(crate) use self::inflate::Inflate;
pub use self::inflate::start_inflate;
use super::{Context, Kind, ResourceSpec, Running, SectionKinds, Use};
use engine::topology::size::Size;
use engine::topology::spec::{Folder, spec};
use engine::topology::value::{Value, parsed};
use engine::topology::{Name, Problem, Resource, schema};

pub fn kinds() -> SectionKinds {
    let kinds = [Kind::only::<PoolSpec>()];
    SectionKinds::new(crate::section::POOL, kinds)
}

spec! {
    struct PoolSpec {
        /// The bdev that holds the pool
        base: Name,
        /// How much of a volume is kept in one place, fixed at creation: a power of two from 16K to 64M [default: 1M]
        cluster_size: Option<Size>,
        /// How full the pool gets before it warns [default: 80%]
        warn_at: Percent = Percent(80),
        /// Discard from the base what becomes free [default: true]
        discard: bool = true,
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Percent(u8);

impl Value for Percent {
    const PLACEHOLDER: &'static str = "PERCENT";
    const EXPECTED: &'static str = "a whole percentage from 1 to 100";

    fn read(json: &Json, _: Folder) -> Result<Self, Problem> {
        parsed(json, |text| {
            let number = text.strip_suffix('%').unwrap_or(text).trim_end().parse().ok();
            number.filter(|number| (1..=100).contains(number)).map(Self)
        })
    }

    fn write(&self) -> Json {
        self.0.into()
    }

    fn schema() -> Json {
        schema::either([schema::whole(1, 100), schema::text(r"^\s*[0-9]+\s*%\s*$")])
    }
}

/// Words a pool's error for an operator.
pub fn pool_problem(error: Error) -> Problem {
    match error {
        Error::NoSpace(bytes) => Problem::new(
            format_args!("the pool is {} short for that", Size(bytes)),
            "grow its base, or delete or discard something",
        ),
        Error::BaseFull(bytes) => Problem::new(
            format_args!(
                "the storage under the pool has no space for the {} that thick volumes need",
                Size(bytes)
            ),
            "free some there, or leave the volume thin",
        ),
        error => Problem { may_pass: error.is_transient(), ..Problem::from_error(error) },
    }
}

/// A pool that runs.
pub struct OpenPool {
    pub pool: Pool,
    pub(crate) handle: PoolHandle,
    lease: Option<Arc<lease::Leased>>,
}

impl PoolSpec {
    fn tune(&self, pool: &Pool) -> Result<(), Problem> {
        let actual = Size(pool.cluster_size());
        if self.cluster_size.is_some_and(|size| size != actual) {
            let cause = format!("the pool has clusters of {actual}, and that cannot change");
            return Err(Problem::new(cause, "leave the key out").under("cluster_size"));
        }
        pool.set_warning_level(self.warn_at.0);
        pool.set_passes_discards(self.discard);
        Ok(())
    }
}

impl ResourceSpec for PoolSpec {
    fn verifies_bases(&self) -> bool {
        true
    }

    fn check(&self) -> Result<(), Problem> {
        let checked = self.cluster_size.map_or(Ok(()), |size| Pool::check_cluster_size(size.0));
        checked.map_err(|error| pool_problem(error).under("cluster_size"))
    }

    fn uses(&self) -> Vec<Use> {
        vec![Use::whole("base", crate::section::BDEV.id(&self.base))]
    }

    fn keeps_state_on_bases(&self) -> bool {
        true
    }

    fn check_start(&self, cx: &Context) -> Result<(), Problem> {
        self.check_base(cx).map_err(|problem| problem.under("base"))
    }

    fn start(&self, cx: &Context) -> Result<Box<dyn Running>, Problem> {
        let (pool, lease) = self.open(cx).map_err(|problem| problem.under("base"))?;
        self.tune(&pool)?;
        Ok(Box::new(OpenPool { handle: PoolHandle::new(pool.clone()), pool, lease }))
    }

    fn can_update_in_place(&self, next: &Resource, _: &Context) -> bool {
        next.spec::<Self>().is_some_and(|next| next.base == self.base)
    }

    fn update(&self, cx: &Context) -> Result<(), Problem> {
        cx.own::<OpenPool>().map_or(Ok(()), |own| self.tune(&own.pool))
    }

    fn grow(&self, cx: &Context) -> Result<(), Problem> {
        cx.own::<OpenPool>().map_or(Ok(()), |own| own.pool.refresh()).map_err(pool_problem)
    }

    fn status(&self, cx: &Context) -> Details {
        let usage = cx.own::<OpenPool>().map(|OpenPool { pool, .. }| {
            let (usage, volumes) = (pool.usage(), pool.volumes());
            let volumes: Vec<_> = volumes.iter().map(Volume::describe).collect();
            let sizes = volumes.iter().filter(|it| it.provisioning.is_some()).map(|it| it.size);
            PoolUsage {
                uuid: pool.uuid().to_string(),
                cluster_size: pool.cluster_size(),
                size: usage.size,
                used: usage.used,
                reserved: usage.reserved,
                metadata: usage.metadata,
                free: usage.free,
                overcommitted: usage.overcommitted,
                percent: usage.percent(),
                provisioned: sizes.fold(0, u64::saturating_add),
                volumes: volumes.len(),
                low: usage.is_low,
                holding_writes: volumes.iter().any(|volume| volume.held),
            }
        });
        PoolStatus { base: self.base.as_str().to_owned(), usage }.into()
    }
}

impl Running for OpenPool {
    fn is_placeholder(&self) -> bool {
        self.lease.as_ref().is_some_and(|lease| lease.failure() == Some(bdev::IoError::Fenced))
    }

    fn warnings(&self) -> Vec<String> {
        let usage = self.pool.usage();
        let remedy = usage.remedy();
        let mut warnings = Vec::from_iter(usage.failure.map(|it| Error::Failed(it).to_string()));
        let lapse = self.lease.as_ref().and_then(|lease| lease.failure());
        warnings.extend(lapse.map(|why| format!("the pool has no lease on its base: {why}")));
        if usage.is_low {
            let (percent, free) = (usage.percent(), Size(usage.free));
            warnings.push(format!("it is {percent}% full, with {free} free; {remedy}"));
        }
        if usage.lacks_reserve {
            let warning =
                "the storage under it has no room for all of its thick volumes; free some";
            warnings.push(warning.to_owned());
        }
        if usage.lacks_journal {
            let warning = "the state directory has no room for its journal, so first \
                           writes are slow; free some";
            warnings.push(warning.to_owned());
        }
        for volume in self.pool.volumes().iter().map(Volume::describe) {
            let name = volume.name;
            if volume.has_lost_writes {
                warnings.push(format!(
                    "{name:?} may have lost unflushed writes, so its next flush fails; check the \
                     storage under the pool"
                ));
            }
            if volume.held {
                warnings
                    .push(format!("writes to {name:?} are held until there is space; {remedy}"));
            }
            warnings
                .extend(volume.damage.map(|damage| Error::Damaged { name, damage }.to_string()));
        }
        warnings
    }

    fn end_upgrade(&self) {
        self.pool.end_upgrade();
    }

    fn stop(self: Box<Self>) -> Result<(), Problem> {
        drop(self.pool);
        self.handle.close()
    }
}
