//! What a device holds, so that no pool is made over data.

use bdev::{Bdev, Info};
use uuid::Uuid;

use crate::Error;
use crate::store::{Disk, Transfer, read_superblocks};

/// A larger device is read at both ends, where every known format has its signature, and at this
/// many places between.
const SAMPLES: u64 = 256;
const END: u64 = 4 << 20;

const SIGNATURES: [(usize, &[u8], &str); 10] = [
    (0, b"SPDKBLOB", "an SPDK volume store"),
    (0, b"SPDKRAID", "a member of an SPDK array"),
    (0, b"LUKS\xba\xbe", "a LUKS header"),
    (0, b"QFI\xfb", "a qcow2 image"),
    (0, b"XFSB", "an XFS filesystem"),
    (512, b"LABELONE", "an LVM physical volume"),
    (1080, b"\x53\xef", "an ext2, ext3 or ext4 filesystem"),
    (4096, b"\xfc\x4e\x2b\xa9", "a member of an md array"),
    (65600, b"_BHRfS_M", "a Btrfs filesystem"),
    (510, b"\x55\xaa", "a partition table or boot sector"),
];

/// What [`probe`] found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Contents {
    /// Only zeros: in all of a device of up to 40 MiB, or at both ends of a larger one and at 256
    /// places between. An encrypted device is judged by what is stored.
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
        has_data |= bytes != zeros;
        if number == 0 {
            let known = SIGNATURES.iter().find(|(at, magic, _)| bytes[*at..].starts_with(magic));
            name = known.map(|(.., name)| *name);
        }
    });
    outcome.map_err(|cause| Error::Io { action: "read", cause })?;
    Ok(has_data.then(|| name.unwrap_or("data that is not a pool")))
}
