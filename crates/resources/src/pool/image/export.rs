//! An export reads one instant: a snapshot, or a bdev that nothing is writing.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use bdev::{Bdev, Extent, IoError, Op};
use control_api::ChangeError;
use control_api::methods::image::{BeginResult, MAX_PIECES, ReadParams, ReadResult, Transfer};
use engine::topology::{Id, Name, Problem};
use engine::{Engine, Session};

use super::buffer::Buffer;
use super::runs;
use super::{EXPORTING, staging_name};
use crate::bdev::blocking;
use crate::bdev::file::OpenFile;
use crate::bdev::lvol::LvolSpec;
use crate::pool::lookup::{Found, Lock, Pools, find_locked};
use crate::pool::pool_problem;
use crate::section;

enum Source {
    Volume(Found),
    Other(Id),
}

impl Source {
    /// A bdev that stands for no volume goes first, so `pool` tells a volume of its name apart.
    fn find(pools: &Pools, Transfer { pool, name }: &Transfer) -> Result<Self, Problem> {
        let id = Name::new(name).ok().map(|name| section::BDEV.id(&name));
        let spec = id.as_ref().and_then(|id| pools.declared.topology.resources.get(id));
        match id
            .filter(|_| pool.is_none() && spec.is_some_and(|it| it.spec::<LvolSpec>().is_none()))
        {
            Some(id) => Ok(Self::Other(id)),
            None => pools.find(name).map(Self::Volume),
        }
    }

    /// The source's bytes, unless they could be changing.
    fn at_rest(&self, engine: &Engine, pools: &Pools) -> Result<Arc<dyn Bdev>, Problem> {
        let (bdev, id): (Arc<dyn Bdev>, _) = match self {
            Self::Volume(found) => (
                Arc::new(found.pool.volume(&found.name).map_err(pool_problem)?),
                found.bdev.as_ref(),
            ),
            Self::Other(id) => {
                let running = engine.instance(id).and_then(|instance| instance.running.bdev());
                (running.ok_or_else(|| engine.why_not_running(id).of(id))?, Some(id))
            }
        };
        let own = id.filter(|_| !bdev.info().read_only()).cloned().into_iter().collect();
        let may_write = |user: &&Id| {
            let resource = &pools.declared.topology.resources[user];
            let is_busy = |it: Arc<crate::Instance>| {
                it.running.is_connected() || resource.keeps_state_on_bases()
            };
            resource.uses().iter().any(|used| used.writes)
                && engine.instance(user).is_some_and(is_busy)
        };
        match pools.declared.topology.with_users(&own).difference(&own).find(may_write) {
            None => Ok(bdev),
            Some(user) => Err(Problem::new(
                format_args!("it may change while it is read, through {user}"),
                "stop the VM or delete that first, or export a volume",
            )),
        }
    }
}

pub(super) fn begin(session: &mut Session, params: Transfer) -> Result<BeginResult, ChangeError> {
    let mut transfer = params;
    let (pool, name) = (transfer.pool.as_deref(), &transfer.name);
    let is_volume =
        matches!(Source::find(&Pools::of(session, pool)?, &transfer)?, Source::Volume(_));
    if is_volume {
        find_locked(session, pool, name, Lock::Shared)?;
    }
    let pools = Pools::of(session, transfer.pool.as_deref())?;
    let (mut source, mut temporary) = (Source::find(&pools, &transfer)?, false);
    if let Source::Volume(found) = &mut source {
        let snapshot = staging_name(&found.name, EXPORTING);
        match found.pool.snapshot(&[(&found.name, &snapshot)]) {
            Ok(()) => (found.name, found.bdev, temporary) = (snapshot, None, true),
            // A full pool must not keep its data from being rescued.
            Err(lvol::Error::IsSnapshot(_) | lvol::Error::NoSpace(_)) => {}
            Err(error) => return Err(pool_problem(error).into()),
        }
        transfer =
            Transfer { pool: Some(found.pool_id.name.as_str().into()), name: found.name.clone() };
    }
    let size = source.at_rest(session, &pools)?.info().size();
    Ok(BeginResult { transfer, size, temporary, job: None })
}

pub(super) fn read(
    engine: &Engine,
    params: ReadParams,
    shared: Option<BorrowedFd<'_>>,
) -> Result<ReadResult, ChangeError> {
    let ReadParams { transfer: named, offset } = params;
    let buffer = Buffer::new(shared)?;
    let pools = Pools::of(engine, named.pool.as_deref())?;
    let source = Source::find(&pools, &named)?;
    // While the instance is held, the bdev cannot be closed and then opened by another daemon.
    let held = if let Source::Other(id) = &source { engine.instance(id) } else { None };
    let bdev = source.at_rest(engine, &pools)?;

    let (file, size) = (held.as_ref().and_then(|it| it.downcast::<OpenFile>()), bdev.info().size());
    let extent = |at| match file {
        Some(open) => Ok::<_, Problem>(Extent::roughly_in_file(&*open.file, at, size)),
        None => Ok(bdev.extent(at)),
    };
    let (runs, next) = runs::gather(offset..size, buffer.len(), MAX_PIECES, extent)?;
    let fill = || {
        blocking::run_all(&bdev, buffer.requests(Op::Read, &runs)?)?;
        // What a file has lost looks like a hole, so the last call also reads its last block.
        if file.is_some() && next == size {
            let block = bdev.info().block_size().bytes();
            bdev::Blocking::new(bdev.clone())?.read(size - u64::from(block), block as usize)?;
        }
        match file.is_some_and(|open| open.file.is_cut_short()) {
            true => Err(IoError::Truncated),
            false => buffer.pack(&runs),
        }
    };
    let pieces = fill().map_err(|error| {
        Problem::new(format_args!("cannot read from byte {offset} on: {error}"), "see `status`")
    })?;
    Ok(ReadResult { pieces, next })
}
