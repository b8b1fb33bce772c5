//! Every kind of resource: its keys, how it starts, and what it reports.
//!
//! | To add | Write | List it in |
//! |---|---|---|
//! | A kind of bdev | A [`spec!`](crate::topology::spec::spec) with a [`Definition`] | [`bdev::SECTION`] |
//! | A top-level table | The same, and a [`Family`] | [`Section`] |
//! | RPC methods | [`Method`]s, and a command that calls them | [`METHODS`] and `cli/args.rs` |
//!
//! The topology file, the flags of `create` and `set`, plans, rollback, saved state, `status` and
//! `stats` all follow from those. A resource is a *device*, which moves a guest's data and has
//! nothing on top of it, or else a *base*.

pub(crate) mod bdev;
pub(crate) mod blk;
mod certificates;
mod context;
mod definition;
pub(crate) mod device;
pub(crate) mod disk;
mod export;
mod family;
mod key_file;
mod legacy;
pub(crate) mod limit;
mod metrics;
pub(crate) mod pool;
pub(crate) mod port;
pub(crate) mod scsi;
pub(crate) mod sriov;
pub(crate) mod switch;

pub(crate) use self::context::{Context, Instance, Intent};
pub(crate) use self::definition::{Claim, Definition, Running, Survey, Use};
pub(crate) use self::family::{Family, Kind};
pub(crate) use self::legacy::Legacy;
use crate::daemon::api::Method;

/// Declares [`Section`].
macro_rules! sections {
    ($($variant:ident = $family:path,)+) => {
        /// A top-level table of the topology. Each has its own names.
        #[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
        pub(crate) enum Section { $($variant),+ }

        impl Section {
            pub(crate) const ALL: &[Self] = &[$(Self::$variant),+];

            pub(crate) fn family(self) -> &'static Family {
                match self { $(Self::$variant => &$family),+ }
            }
        }
    };
}

// In the order of `status`.
sections! {
    Bdev = bdev::SECTION,
    Pool = pool::SECTION,
    Limit = limit::SECTION,
    Blk = blk::SECTION,
    Scsi = scsi::SECTION,
    Export = export::SECTION,
    Sriov = sriov::SECTION,
    Switch = switch::SECTION,
    Port = port::SECTION,
    Metrics = metrics::SECTION,
}

impl Section {
    pub(crate) fn stores_data(self) -> bool {
        matches!(self, Self::Bdev | Self::Pool)
    }
}

/// The RPC methods besides those that every resource has.
pub(crate) const METHODS: &[&[Method]] =
    &[pool::methods::METHODS, pool::image::METHODS, bdev::raid::METHODS, switch::METHODS];
