//! `[limit.NAME]`, the rates that a group of disks shares, and a disk's own `limit` key.

use crate::section;
use control_api::status::{Details, LimitStatus};
use std::num::NonZeroU64;
use std::time::Duration;

use parking_lot::Mutex;
use queue_runtime::{Direction, Limit};
use serde_json::Value as Json;

use super::{Context, Kind, ResourceSpec, Running, SectionKinds, Use};
use engine::topology::size::Size;
use engine::topology::spec::{Folder, Spec, nested, nested_table, read_key, spec};
use engine::topology::value::{Value, parsed};
use engine::topology::{Name, Problem, schema};

const LONGEST_BURST: Duration = Duration::from_secs(24 * 60 * 60);

pub(crate) fn kinds() -> SectionKinds {
    let kinds = [Kind::only::<Rates>()];
    SectionKinds::new(crate::section::LIMIT, kinds)
}

spec! {
    #[derive(Default)]
    struct Rates {
        /// Reads and writes a second
        iops: Option<Count>,
        /// Reads a second
        read_iops: Option<Count>,
        /// Writes a second
        write_iops: Option<Count>,
        /// Bytes read and written a second, such as 100M
        bps: Option<Size>,
        /// Bytes read a second
        read_bps: Option<Size>,
        /// Bytes written a second
        write_bps: Option<Size>,
        /// For how long unused rate is saved up, such as 5s [default: 10ms]
        burst: Option<Duration>,
    }
}

impl Rates {
    /// Makes a full bucket for each rate. A rate of 0 is no limit, as it is to QEMU and SPDK.
    fn limits(&self) -> Vec<Limit> {
        let burst = self.burst.unwrap_or_default();
        let mut limits = Vec::new();
        for (direction, requests, bytes) in [
            (Direction::Both, self.iops, self.bps),
            (Direction::Reads, self.read_iops, self.read_bps),
            (Direction::Writes, self.write_iops, self.write_bps),
        ] {
            let requests = requests.and_then(|count| NonZeroU64::new(count.0));
            limits.extend(requests.map(|rate| Limit::requests(direction, rate, burst)));
            let bytes = bytes.and_then(|size| NonZeroU64::new(size.0));
            limits.extend(bytes.map(|rate| Limit::bytes(direction, rate, burst)));
        }
        limits
    }
}

/// The buckets of some [`Rates`], which keep their credit until the rates change.
#[derive(Default)]
pub(crate) struct Buckets(Mutex<(Rates, Vec<Limit>)>);

impl Buckets {
    fn set(&self, rates: &Rates) {
        let mut state = self.0.lock();
        if state.0 != *rates {
            *state = (rates.clone(), rates.limits());
        }
    }

    fn limits(&self) -> Vec<Limit> {
        self.0.lock().1.clone()
    }
}

impl Running for Buckets {}

impl ResourceSpec for Rates {
    fn check(&self) -> Result<(), Problem> {
        if self.burst > Some(LONGEST_BURST) {
            return Err(Problem::new("the burst is too long", "give at most 24h").under("burst"));
        }
        Ok(())
    }

    fn can_overlap(&self) -> bool {
        true
    }

    fn start(&self, _: &Context) -> Result<Box<dyn Running>, Problem> {
        Ok(Box::new(Buckets((self.clone(), self.limits()).into())))
    }

    fn live_keys(&self) -> &'static [&'static str] {
        &["iops", "read_iops", "write_iops", "bps", "read_bps", "write_bps", "burst"]
    }

    fn update(&self, cx: &Context) -> Result<(), Problem> {
        cx.own::<Buckets>().inspect(|buckets| buckets.set(self));
        Ok(())
    }

    fn status(&self, _: &Context) -> Details {
        LimitStatus { rates: self.write() }.into()
    }
}

/// A disk's own rates, and the group that it is in.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct DiskLimit {
    rates: Rates,
    group: Option<Name>,
}

impl DiskLimit {
    pub(crate) fn uses(&self, key: &'static str) -> Option<Use> {
        self.group.as_ref().map(|group| Use::shared(key, section::LIMIT.id(group)))
    }

    /// Returns every limit that a disk is under. The disk keeps its `own` buckets from one call to the next.
    pub(crate) fn limits(&self, own: &Buckets, cx: &Context) -> Result<Vec<Limit>, Problem> {
        own.set(&self.rates);
        let group = self.group.as_ref().map(|name| cx.base::<Buckets>(&section::LIMIT.id(name)));
        Ok([own].into_iter().chain(group.transpose()?).flat_map(Buckets::limits).collect())
    }
}

impl Value for DiskLimit {
    const PLACEHOLDER: &'static str = "KEY=VALUE,...";
    const EXPECTED: &'static str = "a table such as { iops = 10000 } or { group = \"tenant\" }";

    fn read(json: &Json, folder: Folder) -> Result<Self, Problem> {
        let table = nested_table::<Self>(json)?;
        let rates: Rates = nested(&table, &["group"], folder)?;
        rates.check()?;
        Ok(Self { rates, group: read_key(&table, "group", Some(None), folder)? })
    }

    fn write(&self) -> Json {
        let group = self.group.iter().map(|group| ("group".to_owned(), group.write()));
        Json::Object(self.rates.write().into_iter().chain(group).collect())
    }

    fn schema() -> Json {
        schema::nested(Rates::keys(), &[("group", Name::schema())])
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Count(pub u64);

impl Value for Count {
    const PLACEHOLDER: &'static str = "COUNT";
    const EXPECTED: &'static str = "a whole number, or 0 for no limit";

    fn read(json: &Json, _: Folder) -> Result<Self, Problem> {
        // TOML has no larger integers.
        parsed(json, |text| text.replace('_', "").parse::<i64>().ok()?.try_into().ok().map(Self))
    }

    fn write(&self) -> Json {
        self.0.into()
    }

    fn schema() -> Json {
        schema::whole(0, i64::MAX.unsigned_abs())
    }
}

/// A `limit` key as the topology spells it, for `status`.
pub(crate) fn keys_of(limit: &impl Value) -> control_api::Table {
    limit.write().as_object().cloned().unwrap_or_default()
}
