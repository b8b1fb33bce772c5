//! An import fills a stand-in, which gets its real name once all of it is durable.

use super::pieces::GRAIN;
use crate::section;
use control_api::methods::image::{
    BeginParams, BeginResult, FinishParams, Transfer, WINDOW, WriteParams,
};
use std::collections::BTreeSet;
use std::sync::Arc;

use bdev::{Bdev, IoError, Op};
use guest_mem::Scatter;
use lvol::{Pool, Provisioning};
use serde_json::json;

use super::{Found, IMPORTING, Pools, find_stand_in, stand_in, stands_for, transfer};
use crate::bdev::blocking;
use control_api::Action;
use control_api::text::{list, printable};
use control_api::{Change, Outcome};
use engine::Engine;
use engine::topology::size::Size;
use engine::topology::spec::Table;
use engine::topology::{Name, Problem};
use engine::{ChangeError, Request};
use engine::{ChangeOptions, Session};

/// The part of a pool that an import leaves free, since a full pool holds up guests' writes.
const SPARED_PERCENT: u64 = 5;

fn declare(pool: &Name, name: &Name, size: u64) -> Request {
    let keys = [("kind", json!("lvol")), ("pool", json!(pool.as_str())), ("size", json!(size))];
    let keys = Table::from_iter(keys.map(|(key, value)| (key.to_owned(), value)));
    Request::Create { id: section::BDEV.id(name), keys }
}

pub(super) fn begin(
    session: &mut Session,
    params: BeginParams,
) -> Result<BeginResult, ChangeError> {
    let BeginParams { pool, name, size } = params;
    let (name, pools) = (Name::new(&name)?, Pools::of(session, pool.as_deref())?);
    let (pool_name, pool) = match Vec::from_iter(pools.each())[..] {
        [only] => only,
        [] => return Err(Problem::new("no pool runs", "make one with `create pool`").into()),
        ref several => {
            let names = list(several.iter().map(|(name, _)| name.as_str()));
            let remedy = format!("choose one of {names} with --pool");
            return Err(Problem::new("there are several pools", remedy).into());
        }
    };
    if pool.volume(name.as_str()).is_ok() {
        return Err(
            crate::pool::pool_problem(lvol::Error::NameTaken(name.as_str().to_owned())).into()
        );
    }
    let id = section::BDEV.id(&name);
    if session.declared().saved().resources.contains_key(&id) {
        return Err(Problem::new("it already exists", "choose another name").of(&id).into());
    }

    // What a killed import of this name left behind.
    for old in pool.volumes().iter().map(|volume| volume.describe().name) {
        if stands_for(&old, IMPORTING) == Some(name.as_str())
            && find_stand_in(&pools, &old, &[IMPORTING]).is_ok()
        {
            pool.delete(&old).map_err(crate::pool::pool_problem)?;
        }
    }
    let base = pools.topology.find(&section::POOL.id(pool_name))?.uses().pop();
    let base = base.and_then(|used| session.instance(&used.base)?.running.bdev());
    let block = base.map_or(1, |base| base.info().block_size().bytes().into());
    let size = size.checked_next_multiple_of(block).unwrap_or(size);
    let name = stand_in(name.as_str(), IMPORTING);
    pool.create(&name, size, Provisioning::Thin).map_err(crate::pool::pool_problem)?;
    let transfer = Transfer { pool: Some(pool_name.as_str().to_owned()), name };
    Ok(BeginResult { transfer, size, temporary: true })
}

fn check_room(pool: &Pool, places: impl Iterator<Item = (u64, usize)>) -> Result<(), Problem> {
    let (usage, cluster) = (pool.measure(), pool.cluster_size());
    let clusters =
        places.flat_map(|(at, len)| at / cluster..at.saturating_add(len as u64).div_ceil(cluster));
    let needed = BTreeSet::from_iter(clusters).len() as u64 * cluster;
    if usage.free >= needed + usage.capacity() / 100 * SPARED_PERCENT {
        return Ok(());
    }
    let cause = format!(
        "the image does not fit in the pool of {}, whose last {SPARED_PERCENT}% are kept for guests",
        Size(usage.capacity()).rounded()
    );
    Err(Problem::new(cause, usage.remedy()))
}

fn failed(error: IoError) -> Problem {
    Problem::new(format_args!("cannot write the volume: {error}"), "see `status`")
}

pub(super) fn write(engine: &Engine, params: WriteParams) -> Result<(), ChangeError> {
    let WriteParams { transfer: Transfer { pool, name }, pieces } = params;
    let data: Vec<_> = pieces.iter().map(super::pieces::decode).collect::<Result<_, _>>()?;
    if pieces.len() > WINDOW / GRAIN || data.iter().map(Vec::len).sum::<usize>() > WINDOW {
        let remedy = format!("give at most {} in {} pieces", Size(WINDOW as u64), WINDOW / GRAIN);
        return Err(Problem::new("that is too much for one call", remedy).into());
    }
    let pools = Pools::of(engine, pool.as_deref())?;
    let pool = find_stand_in(&pools, &name, &[IMPORTING])?.pool;
    check_room(&pool, pieces.iter().zip(&data).map(|(piece, bytes)| (piece.offset, bytes.len())))?;

    let buffer = Scatter::allocate(WINDOW).map_err(|error| failed(error.into()))?;
    let (mut parts, mut end) = (Vec::new(), 0);
    for (piece, bytes) in pieces.iter().zip(&data) {
        buffer.write(end, bytes).map_err(|error| failed(error.into()))?;
        parts.push((piece.offset, end..end + bytes.len()));
        end += bytes.len();
    }
    let volume: Arc<dyn Bdev> = Arc::new(pool.volume(&name).map_err(crate::pool::pool_problem)?);
    transfer(&volume, Op::Write, &buffer, parts).map_err(failed)?;
    Ok(())
}

pub(super) fn finish(session: &mut Session, params: FinishParams) -> Result<Outcome, ChangeError> {
    let FinishParams { transfer: Transfer { pool, name }, snapshot } = params;
    let found = find_stand_in(&Pools::of(session, pool.as_deref())?, &name, &[IMPORTING])?;
    let (pool, real) = (&found.pool, Name::new(stands_for(&name, IMPORTING).unwrap_or_default())?);
    let volume: Arc<dyn Bdev> = Arc::new(pool.volume(&name).map_err(crate::pool::pool_problem)?);
    blocking::run(&volume, Op::Flush, 0).map_err(failed)?;

    pool.forget_content_id(&name).map_err(crate::pool::pool_problem)?;

    let mut outcome = if snapshot {
        pool.snapshot(&[(&name, real.as_str())]).map_err(crate::pool::pool_problem)?;
        let warnings = Vec::from_iter(pool.delete(&name).err().map(crate::pool::pool_problem));
        Outcome { changes: Vec::new(), warnings }
    } else {
        pool.rename(&name, real.as_str()).map_err(crate::pool::pool_problem)?;
        let request = declare(&found.pool_name, &real, volume.info().size());
        let undo = |_: &ChangeError| drop(pool.rename(real.as_str(), &name));
        session.change(request, ChangeOptions::default()).inspect_err(undo)?
    };
    let change = Change::new(Action::Create, Found { name: real.as_str().into(), ..found }, &[]);
    tracing::info!("{}, from an image", printable(&change));
    outcome.changes.insert(0, change);
    Ok(outcome)
}
