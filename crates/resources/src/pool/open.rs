//! Opening the pool that is meant, as its only writer, or making a new one.

use crate::ContextExt;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use bdev::{Bdev, IoError};
use lease::Leased;
use lvol::{Contents, Error, Pool};
use serde::{Deserialize, Serialize};

use super::PoolSpec;
use crate::{Context, StartOptions};
use engine::topology::Problem;

/// The offset of the lease: between the two superblocks, where a pool stores nothing.
const LEASE_OFFSET: u64 = 32 << 10;

#[derive(Deserialize, Serialize)]
struct Pin {
    pool: String,
}

impl PoolSpec {
    /// Opens or makes the pool, and returns it with its lease. A pool on RAM needs none.
    pub(super) fn open(&self, cx: &Context) -> Result<(Pool, Option<Arc<Leased>>), Problem> {
        let base = cx.bdev(&self.base)?;
        let mut options = Pool::options().label(cx.id.to_string());
        if let Some(size) = self.cluster_size {
            options = options.cluster_size(size.0);
        }
        lease::clear_fence(&base);
        if !base.is_reachable() {
            return Err(self.lease_problem(IoError::Unavailable.into()));
        }
        let found = self.find(&base, cx)?;
        let uuid = match (found, cx.options.is_volatile) {
            // A null disk does not keep what is written, so the pool is not opened again.
            (None, true) => return Ok((self.format(&base, &options, cx)?, None)),
            (Some(_), true) => {
                return Ok((options.open(base).map_err(crate::pool::pool_problem)?, None));
            }
            (None, false) => self.format(&base, &options, cx)?.uuid().as_u128(),
            (Some(uuid), false) => uuid,
        };

        let lease = lease::Options::new(LEASE_OFFSET, uuid.to_be_bytes())
            .record(lease_record(cx, uuid))
            .label(cx.id.to_string())
            .known(cx.options.is_known && found.is_some())
            .resume(cx.handover.is_some())
            .adopt(cx.options.adopt);
        let leased = lease.acquire(base).map_err(|error| self.lease_problem(error))?;
        options = options.journal_dir(cx.state_dir).discard_journal(leased.has_lost_writes());
        options = options.restored(cx.options.adopt).resume(cx.handover.is_some());
        let pool = options.open(leased.clone()).map_err(crate::pool::pool_problem)?;
        if pool.uuid().as_u128() != uuid {
            let cause = format!("another daemon has just made a pool on {:?}", self.base.as_str());
            return Err(Problem::new(cause, "give each its own storage"));
        }
        leased.clear_lost_writes();
        cx.pin(Pin { pool: format!("{uuid:032x}") });
        Ok((pool, Some(leased)))
    }

    /// Makes an empty pool, unless another daemon is using the base.
    fn format(
        &self,
        base: &Arc<dyn Bdev>,
        options: &lvol::Options,
        cx: &Context,
    ) -> Result<Pool, Problem> {
        pmem_raid::check_unleased(base, &cx.id.to_string(), cx.options.adopt)
            .map_err(|it| self.lease_problem(it))?;
        options.clone().overwrite(base.clone()).map_err(crate::pool::pool_problem)
    }

    /// Refuses a base that is running, and on which the pool could be neither opened nor made.
    pub(super) fn check_base(&self, cx: &Context) -> Result<(), Problem> {
        let base = cx.bdev(&self.base).ok().filter(|base| !base.is_remote());
        base.map_or(Ok(()), |base| self.find(&base, cx).map(drop))
    }

    /// The identity of the pool to open, or `None` if one is to be made.
    fn find(&self, base: &Arc<dyn Bdev>, cx: &Context) -> Result<Option<u128>, Problem> {
        let StartOptions { may_create, is_known, force, erase, is_on_erased, .. } = cx.options;
        let (name, pin) = (self.base.as_str(), cx.pinned::<Pin>());
        let contents = match lvol::probe(&**base) {
            Err(error) if erase && !matches!(error, Error::Io { .. } | Error::Start(_)) => {
                return Ok(None);
            }
            probed => probed.map_err(crate::pool::pool_problem)?,
        };
        let (cause, remedy) = match contents {
            Contents::Pool(uuid) if pin.is_none_or(|it| it.pool == uuid.simple().to_string()) => {
                return Ok(Some(uuid.as_u128()));
            }
            _ if erase => return Ok(None),
            Contents::Pool(uuid) => (
                format!("{name:?} now holds another pool, {uuid}"),
                "put its own storage back, or give --adopt with its name if that pool is meant",
            ),
            Contents::Blank if force || is_on_erased || may_create && !is_known => return Ok(None),
            // Under a pool that has run, other data means a mistyped base or a wrong key.
            _ if force && !is_known && cx.pins.get::<Pin>(cx.id).is_none() => return Ok(None),
            Contents::Other(what) => (
                format!("{name:?} holds {what}, which is left untouched"),
                if is_known {
                    "check its path and its key"
                } else {
                    "check its path, or use a blank bdev"
                },
            ),
            _ => (format!("the pool was on {name:?}, which is now blank"), "put its storage back"),
        };
        Err(Problem::new(cause, remedy))
    }

    fn lease_problem(&self, error: lease::Error) -> Problem {
        use lease::Error::{AlreadyOpen, Io, NotClosed, Older};
        let other_remedy = match error {
            Older => ", or give --adopt with the pool's name to go on from this one",
            AlreadyOpen => ", or give --adopt with the pool's name to go on from this copy",
            NotClosed { .. } => ", or give --adopt with the pool's name if that daemon is gone",
            _ => "",
        };
        let message = format!("{:?} {error}{other_remedy}", self.base.as_str());
        let may_pass = matches!(error, AlreadyOpen) || matches!(error, Io(it) if it.is_transient());
        Problem { may_pass, ..Problem::from_error(message) }
    }
}

/// The file in which this host remembers the pool's lease. Under a new name, a pool keeps the record
/// that it had. If that is locked, the pool is a copy of one that is open, and gets its own.
fn lease_record(cx: &Context, uuid: u128) -> PathBuf {
    let suffix = format!("-{uuid:032x}");
    let own = cx.state_dir.join(format!("lease-{}{suffix}", cx.id.name.abbreviated(64)));
    if !cx.options.is_known {
        let files = fs::read_dir(cx.state_dir).into_iter().flatten().flatten();
        let mut records =
            files.filter(|file| file.file_name().to_string_lossy().ends_with(&suffix));
        let is_free =
            |file: &fs::DirEntry| fs::File::open(file.path()).is_ok_and(|it| it.try_lock().is_ok());
        // Link the record, since a failed change goes back to the former name. The link may exist.
        let _ = records.find(is_free).map(|former| fs::hard_link(former.path(), &own));
    }
    own
}
