//! The `image_*` methods, which move plain bytes in and out in bounded pieces.
//!
//! The daemon never opens or parses an image: the command does, with its user's rights. An
//! unfinished transfer is a staging volume with a telling name, and for an import also a job.

mod buffer;
mod export;
mod import;
mod job;
pub mod runs;

use std::hash::{BuildHasher, RandomState};

use control_api::ChangeError;
use control_api::methods::image as api;
use control_api::methods::image::DiscardParams;

pub(crate) use self::job::Import;
use super::lookup::{Found, Lock, Pools, find_locked};
use super::pool_problem;
use crate::Methods;
use control_api::text::quoted;
use engine::Session;
use engine::topology::Problem;

pub(crate) fn register(methods: &mut impl Methods) {
    methods.change(api::BEGIN_IMPORT, import::begin);
    methods.transfer(api::WRITE, import::write);
    methods.change(api::FINISH_IMPORT, import::finish);
    methods.change(api::BEGIN_EXPORT, export::begin);
    methods.transfer(api::READ, export::read);
    methods.change(api::DISCARD, discard);
}

/// What stands between a volume's name and the random digits of its staging volume.
const IMPORTING: &str = ".partial-";
const EXPORTING: &str = ".export-";
const DIGITS: usize = 8;

fn staging_name(name: &str, mark: &str) -> String {
    format!("{name}{mark}{:0DIGITS$x}", RandomState::new().hash_one(()) >> 32)
}

/// The name of the volume that is transferred through `volume`, if that is a staging volume.
fn staged_name<'a>(volume: &'a str, mark: &str) -> Option<&'a str> {
    let (name, digits) = volume.rsplit_once(mark)?;
    (digits.len() == DIGITS && digits.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(name)
}

/// Whether `volume` is the name of an unfinished import or export.
pub fn is_staging_volume(volume: &str) -> bool {
    [IMPORTING, EXPORTING].iter().any(|mark| staged_name(volume, mark).is_some())
}

/// Finds a staging volume. No other volume can be written or deleted by these methods.
fn find_staging(pools: &Pools, name: &str, marks: &[&str]) -> Result<Found, Problem> {
    let is_marked = marks.iter().any(|mark| staged_name(name, mark).is_some());
    let found = pools.find(name).ok().filter(|found| is_marked && found.bdev.is_none());
    found.ok_or_else(|| {
        let cause = format!("no transfer is under way in {}", quoted(name));
        Problem::new(cause, "it was deleted, or another import of that name began, so start again")
    })
}

/// [Finds](find_staging) a staging volume, and locks its pool.
fn lock_staging(
    session: &mut Session,
    pool: Option<&str>,
    name: &str,
    marks: &[&str],
    lock: Lock,
) -> Result<Found, Problem> {
    find_staging(&Pools::of(session, pool)?, name, marks)?;
    find_locked(session, pool, name, lock)?;
    find_staging(&Pools::of(session, pool)?, name, marks)
}

fn discard(session: &mut Session, params: DiscardParams) -> Result<(), ChangeError> {
    let DiscardParams { pool, name, error } = params;
    let found =
        lock_staging(session, pool.as_deref(), &name, &[IMPORTING, EXPORTING], Lock::Shared)?;
    // A job that is stopping already gives no driver.
    let driver = Import::driver(session, &name).ok().flatten();
    driver.iter().try_for_each(|driver| driver.abort(error.clone()))?;
    match found.pool.delete(&name) {
        Ok(()) | Err(lvol::Error::NoSuchVolume(_)) => Ok(()),
        Err(error) => Err(pool_problem(error).into()),
    }
}
