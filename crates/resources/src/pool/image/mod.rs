//! The `image_*` methods, which move plain bytes in and out in bounded pieces.
//!
//! The daemon never opens or parses an image: the command does, with its user's rights. It keeps
//! nothing between calls either. An unfinished transfer is only a volume with a telling name.

mod export;
mod import;
pub mod pieces;

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::Arc;

use bdev::{Bdev, IoError, Op, Request};
use control_api::ChangeError;
use control_api::methods::image as api;
use control_api::methods::image::Transfer;
use guest_mem::Scatter;

use super::lookup::{Found, Pools};
use crate::Methods;
use crate::bdev::blocking;
use control_api::text::quoted;
use engine::Session;
use engine::topology::Problem;

pub(crate) fn register(methods: &mut impl Methods) {
    methods.change(api::BEGIN_IMPORT, import::begin);
    methods.query(api::WRITE, import::write);
    methods.change(api::FINISH_IMPORT, import::finish);
    methods.change(api::BEGIN_EXPORT, export::begin);
    methods.query(api::READ, export::read);
    methods.change(api::DISCARD, discard);
}

/// What stands between a volume's name and the random digits of its stand-in.
const IMPORTING: &str = ".partial-";
const EXPORTING: &str = ".export-";
const DIGITS: usize = 8;

fn stand_in(name: &str, mark: &str) -> String {
    format!("{name}{mark}{:0DIGITS$x}", RandomState::new().hash_one(()) >> 32)
}

/// The name that `volume` is a stand-in for, if it is one.
fn stands_for<'a>(volume: &'a str, mark: &str) -> Option<&'a str> {
    let (name, digits) = volume.rsplit_once(mark)?;
    (digits.len() == DIGITS && digits.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(name)
}

pub fn is_stand_in(volume: &str) -> bool {
    [IMPORTING, EXPORTING].iter().any(|mark| stands_for(volume, mark).is_some())
}

/// No other volume can be written or deleted by these methods.
fn find_stand_in(pools: &Pools, name: &str, marks: &[&str]) -> Result<Found, Problem> {
    let is_marked = marks.iter().any(|mark| stands_for(name, mark).is_some());
    let found = pools.find(name).ok().filter(|found| is_marked && found.bdev.is_none());
    found.ok_or_else(|| {
        let cause = format!("no transfer is under way in {}", quoted(name));
        Problem::new(cause, "it was deleted, or another import of that name began, so start again")
    })
}

fn discard(session: &mut Session, params: Transfer) -> Result<(), ChangeError> {
    let Transfer { pool, name } = params;
    let pools = Pools::of(session, pool.as_deref())?;
    let found = find_stand_in(&pools, &name, &[IMPORTING, EXPORTING])?;
    found.pool.delete(&name).map_err(crate::pool::pool_problem)?;
    Ok(())
}

/// Reads or writes ranges of `buffer`, each at its own offset in the bdev.
fn transfer(
    bdev: &Arc<dyn Bdev>,
    op: Op,
    buffer: &Scatter,
    parts: impl IntoIterator<Item = (u64, Range<usize>)>,
) -> Result<(), IoError> {
    let request = |(offset, range)| {
        let mut request = Request::new();
        request.data_mut().assign(buffer, range)?;
        request.prepare(op, offset);
        Ok(request)
    };
    blocking::run_all(bdev, parts.into_iter().map(request).collect::<Result<_, IoError>>()?)
}
