//! What a device holds, so that no pool is made over data.

use bdev::{Bdev, Info, Signature};
use uuid::Uuid;

use crate::Error;
use crate::format::LEASE;
use crate::store::{Disk, Transfer, read_superblocks};

/// A larger device is read at both ends, where every known format has its signature, and at this
/// many places between.
const SAMPLES: u64 = 256;
const END: u64 = 4 << 20;

/// What [`probe`] found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Contents {
    /// Only zeros: in all of a device of up to 40 MiB, or at both ends of a larger one and at 256
    /// places between. An encrypted device is judged by what is stored. A lease block does not count.
    Blank,
    /// The pool with this identity.
    Pool(Uuid),
    /// Something else, in words.
    Other(&'static str),
}

/// Reads what `device` holds. A pool whose superblocks cannot be used is an error.
pub fn probe(device: &dyn Bdev) -> Result<Contents, Error> {
    contents(&mut Disk::open(device)?, device)
}

pub(crate) fn contents(disk: &mut Disk, device: &dyn Bdev) -> Result<Contents, Error> {
    if let Some(found) = read_superblocks(disk, device.info())? {
        return Ok(Contents::Pool(Uuid::from_bytes(found.newest.uuid)));
    }
    let Some(stored) = device.ciphertext() else {
        return Ok(foreign(disk, device.info())?.map_or(Contents::Blank, Contents::Other));
    };
    let found = foreign(&mut Disk::open(&*stored)?, stored.info())?;
    Ok(found.map_or(Contents::Blank, |_| Contents::Other("data that is no pool under this key")))
}

pub(crate) fn foreign(disk: &mut Disk, info: Info) -> Result<Option<&'static str>, Error> {
    let step = Disk::STEP as u64;
    let (steps, end) = (info.size().div_ceil(step), END / step);
    let between = (0..SAMPLES).map(|n| end + n * steps.saturating_sub(2 * end) / SAMPLES);
    let places = (0..end).chain(between).chain(steps.saturating_sub(end)..steps);
    let mut places: Vec<_> = places.filter(|&place| place < steps).collect();
    places.sort_unstable();
    places.dedup();

    let reads = places.iter().map(|place| {
        let len = usize::try_from(step.min(info.size() - place * step)).unwrap_or(0);
        Transfer::Read { at: place * step, len }
    });
    let (mut bytes, zeros) = (vec![0; Disk::STEP], vec![0; Disk::STEP]);
    let (mut name, mut has_data, mut outcome) = (None, false, Ok(()));
    disk.run(reads, |number, data| {
        bytes.fill(0);
        outcome = outcome.and(data.and_then(|it| Ok(it.read_into(0, &mut bytes[..it.len()])?)));
        if number == 0 {
            name = Signature::find(&bytes).map(Signature::description);
            (0..).zip(&mut bytes).filter(|(at, _)| LEASE.contains(at)).for_each(|(_, it)| *it = 0);
        }
        has_data |= bytes != zeros || name.is_some();
    });
    outcome.map_err(|cause| Error::Io { action: "read", cause })?;
    Ok(has_data.then(|| name.unwrap_or("data that is not a pool")))
}
