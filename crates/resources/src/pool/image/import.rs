//! An import fills a staging volume, which gets its real name once all of it is durable.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use bdev::{Bdev, IoError, Op};
use control_api::methods::image::{BeginParams, BeginResult, FinishParams, Transfer, WriteParams};
use control_api::text::{list, printable};
use control_api::{Action, Change, Outcome};
use engine::jobs::Progress;
use engine::topology::size::Size;
use engine::topology::spec::Table;
use engine::topology::{Id, Name, Problem};
use engine::{ChangeError, ChangeOptions, Engine, Request, Session};
use lvol::{Pool, Provisioning};
use serde_json::json;

use super::buffer::Buffer;
use super::runs::Run;
use super::{IMPORTING, Import, find_staging, lock_staging, staged_name, staging_name};
use crate::bdev::blocking;
use crate::pool::lookup::{Found, Lock, Pools, running_pool};
use crate::pool::pool_problem;
use crate::section;

/// The part of a pool that an import leaves free, since a full pool holds up guests' writes.
const SPARED_PERCENT: u64 = 5;

fn declare(pool: &Name, name: &Name, size: u64) -> Request {
    let keys = [("kind", json!("lvol")), ("pool", json!(pool.as_str())), ("size", json!(size))];
    let keys = Table::from_iter(keys.map(|(key, value)| (key.to_owned(), value)));
    Request::Create { id: section::BDEV.id(name), keys }
}

/// The pool that is named, or the only one that runs.
fn choose_pool(engine: &Engine, name: Option<&str>) -> Result<Id, Problem> {
    let pools = Pools::of(engine, name)?;
    match Vec::from_iter(pools.each().map(|(id, _)| id))[..] {
        [only] => Ok(only.clone()),
        [] => Err(Problem::new("no pool runs", "make one with `create pool`")),
        ref several => {
            let names = list(several.iter().map(|id| id.name.as_str()));
            Err(Problem::new(
                "there are several pools",
                format!("choose one of {names} with --pool"),
            ))
        }
    }
}

pub(super) fn begin(
    session: &mut Session,
    params: BeginParams,
) -> Result<BeginResult, ChangeError> {
    let BeginParams { pool, name, size, client } = params;
    let (name, pool_id) = (Name::new(&name)?, choose_pool(session, pool.as_deref())?);
    session.lock_shared([pool_id.clone()])?;
    let (pool, pool_name) = (running_pool(session, &pool_id)?, pool_id.name.as_str());
    if pool.volume(name.as_str()).is_ok() {
        return Err(pool_problem(lvol::Error::NameTaken(name.as_str().to_owned())).into());
    }
    let id = section::BDEV.id(&name);
    if session.is_declared(&id) {
        return Err(Problem::new("it already exists", "choose another name").of(&id).into());
    }

    // This import takes the place of any other of the same name.
    let pools = Pools::of(session, Some(pool_name))?;
    for old in pool.names_starting_with(&format!("{}{IMPORTING}", name.as_str())) {
        if staged_name(&old, IMPORTING) == Some(name.as_str())
            && find_staging(&pools, &old, &[IMPORTING]).is_ok()
        {
            match pool.delete(&old) {
                Ok(()) | Err(lvol::Error::NoSuchVolume(_)) => {}
                Err(error) => return Err(pool_problem(error).into()),
            }
        }
    }
    let base = pools.declared.topology.find(&pool_id)?.uses().pop();
    let base = base.and_then(|used| session.instance(&used.base)?.running.bdev());
    let block = base.map_or(1, |base| base.info().block_size().bytes().into());
    let size = size.checked_next_multiple_of(block).unwrap_or(size);
    let staging = staging_name(name.as_str(), IMPORTING);
    let made = pool.create(&staging, size, Provisioning::Thin).map_err(pool_problem)?;
    let (volume, cache_epoch) = (made.uuid().to_string(), made.cache_epoch());
    drop(made);
    let job = Import { staging: staging.clone(), volume, size, client, cache_epoch };
    let job = session.jobs.start(&pool_id, Some(name.as_str()), None, job);
    let job = job.inspect_err(|_| drop(pool.delete(&staging)))?;
    let transfer = Transfer { pool: Some(pool_name.to_owned()), name: staging };
    Ok(BeginResult { transfer, size, temporary: true, job: Some(job) })
}

fn check_room(pool: &Pool, runs: &[Run]) -> Result<(), Problem> {
    let (usage, unit) = (pool.measure(), pool.subcluster_size());
    let touched = runs.iter().map(|run| run.end().div_ceil(unit) - run.offset / unit);
    let needed = touched.sum::<u64>() * unit;
    if usage.free >= needed + usage.capacity() / 100 * SPARED_PERCENT {
        return Ok(());
    }
    let cause = format!(
        "the image does not fit in the pool of {}, whose last {SPARED_PERCENT}% are kept for guests",
        Size(usage.capacity()).rounded()
    );
    Err(Problem::new(cause, usage.remedy()))
}

fn open(staging: &Found) -> Result<Arc<dyn Bdev>, Problem> {
    Ok(Arc::new(staging.pool.volume(&staging.name).map_err(pool_problem)?))
}

fn failed(error: IoError) -> Problem {
    Problem::new(format_args!("cannot write the volume: {error}"), "see `status`")
}

pub(super) fn write(
    engine: &Engine,
    params: WriteParams,
    shared: Option<BorrowedFd<'_>>,
) -> Result<(), ChangeError> {
    let WriteParams { transfer: Transfer { pool, name }, pieces, position, flush } = params;
    let buffer = Buffer::new(shared)?;
    let runs = buffer.unpack(&pieces)?;
    let found = find_staging(&Pools::of(engine, pool.as_deref())?, &name, &[IMPORTING])?;
    let driver = Import::driver(engine, &name)?;
    if !runs.is_empty() {
        let written = write_runs(&found, &buffer, &runs);
        written.inspect_err(|error| Import::note_failure(engine, &name, &found.pool, error))?;
    }
    if let Some(driver) = &driver {
        let reached = runs.iter().map(Run::end).chain(position).max().unwrap_or(0);
        driver.set_progress(|it| Progress { done: it.done.max(reached).min(it.total), ..it });
    }
    if flush {
        flush_staging(engine, &found)?;
    }
    Ok(())
}

fn write_runs(staging: &Found, buffer: &Buffer, runs: &[Run]) -> Result<(), Problem> {
    let volume = open(staging)?;
    let mut io = blocking::hurried(&volume).map_err(failed)?;
    let requests = buffer.requests(Op::Write, runs).map_err(failed)?;
    let _turn = staging.pool.import_turn();
    check_room(&staging.pool, runs)?;
    io.run_all(requests).map(drop).map_err(failed)
}

fn flush_staging(engine: &Engine, staging: &Found) -> Result<(), Problem> {
    let flushed = blocking::run(&open(staging)?, Op::Flush, 0).map_err(failed);
    flushed.inspect_err(|error| Import::note_failure(engine, &staging.name, &staging.pool, error))
}

pub(super) fn finish(session: &mut Session, params: FinishParams) -> Result<Outcome, ChangeError> {
    let FinishParams { transfer: Transfer { pool, name }, snapshot } = params;
    let engine = session.engine();
    let found = find_staging(&Pools::of(&engine, pool.as_deref())?, &name, &[IMPORTING])?;
    let driver = Import::driver(&engine, &name)?;
    Import::check_epoch(&engine, &found.pool.volume(&name).map_err(pool_problem)?)?;
    // The flush may take long, so it comes before the lock.
    flush_staging(&engine, &found)?;
    drop(found);

    let found = lock_staging(session, pool.as_deref(), &name, &[IMPORTING], Lock::Exclusive)?;
    let pool = found.pool.clone();
    let outcome = publish(session, found, snapshot);
    let mut outcome =
        outcome.inspect_err(|error| Import::note_failure(&engine, &name, &pool, error))?;
    outcome.warnings.extend(driver.and_then(|driver| driver.finish().err()));
    Ok(outcome)
}

/// Makes the volume, with its bdev, or the snapshot that `staging` was filled for.
fn publish(session: &mut Session, staging: Found, snapshot: bool) -> Result<Outcome, ChangeError> {
    let (pool, name) = (&staging.pool, &staging.name);
    let real = Name::new(staged_name(name, IMPORTING).unwrap_or_default())?;
    pool.forget_content_id(name).map_err(pool_problem)?;

    let mut outcome = if snapshot {
        pool.snapshot(&[(name, real.as_str())]).map_err(pool_problem)?;
        let warnings = Vec::from_iter(pool.delete(name).err().map(pool_problem));
        Outcome { warnings, ..Outcome::default() }
    } else {
        pool.rename(name, real.as_str()).map_err(pool_problem)?;
        let request = declare(&staging.pool_id.name, &real, staging.volume.info().size());
        let undo = |_: &ChangeError| drop(pool.rename(real.as_str(), name));
        session.change(request, ChangeOptions::default()).inspect_err(undo)?
    };
    let change = Change::new(Action::Create, Found { name: real.as_str().into(), ..staging }, &[]);
    tracing::info!("{}, from an image", printable(&change));
    outcome.changes.insert(0, change);
    Ok(outcome)
}
