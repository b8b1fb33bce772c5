//! Finding out what a device holds. Each function uses the channel of member 0.

use std::sync::Arc;

use bdev::{IoError, Op};

use crate::format::superblock::{self, Label, SIZE, Unlabelled};
use crate::geometry::{LOG_START, bytes};
use crate::member::Device;
use crate::shared::{DISCONNECTED, is_outage};
use crate::stripe::buffer::Buffer;
use crate::stripe::member_io::MemberChannels;
use crate::{Error, Member};

/// How many allocated bytes are read to see whether a device is blank before it is written. The
/// last chunk is read as well.
pub(super) const FULL_SCAN_BYTES: u64 = 1 << 30;
/// How many allocated bytes are read to see whether a device that is only listed is blank.
pub(super) const QUICK_SCAN_BYTES: u64 = CHUNK;
const CHUNK: u64 = 1 << 20;

pub(super) fn failed<'a>(
    action: &'static str,
    device: &'a Device,
) -> impl Fn(IoError) -> Error + 'a {
    move |cause| Error::Member { action, member: device.name.clone(), cause }
}

/// Reads a device's superblock. If one copy has a bad block, the other is used.
pub(super) async fn label(
    channels: &mut MemberChannels,
    device: &Arc<Device>,
) -> Result<Result<Label, Unlabelled>, Error> {
    if !device.bdev.is_reachable() {
        return Err(failed("reach", device)(DISCONNECTED));
    }
    device.note_connection();
    if device.size() < LOG_START {
        return Ok(Err(Unlabelled::Plain));
    }
    let (mut buffer, mut failures) = (Buffer::new(2 * SIZE)?, Vec::new());
    channels.set(0, Some(device));
    for start in [0, SIZE] {
        channels.transfer(0, (Op::Read, start as u64), &buffer, start..start + SIZE);
    }
    channels.drain(|outcome| failures.extend(outcome.result.err().map(|e| (outcome.tag, e)))).await;
    // One copy is enough only if the other is bad, and not if it may be the newer.
    if !device.is_connected() || failures.iter().any(|&(_, error)| is_outage(error)) {
        return Err(failed("reach", device)(DISCONNECTED));
    }
    failures.iter().for_each(|&(start, _)| buffer[bytes(start)..][..SIZE].fill(0));
    match (superblock::decode(&buffer), failures.first()) {
        (Err(Unlabelled::TooNew), _) => Err(Error::TooNew { member: device.name.clone() }),
        (Err(_), Some(&(_, cause))) => Err(failed("read the superblock of", device)(cause)),
        (found, _) => Ok(found),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Contents {
    Zeros,
    /// The device seems unused, and may read as anything.
    Blank,
    Data {
        at: u64,
    },
}

/// Reads up to `budget` bytes of what is allocated. With `wipe`, zeroes what it finds.
pub(super) async fn contents(
    channels: &mut MemberChannels,
    device: &Arc<Device>,
    mut budget: u64,
    wipe: bool,
) -> Result<Contents, Error> {
    let (size, block) = (device.size(), u64::from(device.bdev.info().block_size().bytes()));
    let buffer = Buffer::new(bytes(CHUNK.min(size)))?;
    let (mut offset, mut allocated_to, mut found) = (0, 0, Contents::Zeros);
    channels.set(0, Some(device));
    while offset < size {
        if offset >= allocated_to {
            let extent = device.extent(offset);
            if !extent.is_allocated() && extent.size() >= block {
                offset += extent.size() / block * block;
                continue;
            }
            allocated_to = offset + extent.size().max(1).next_multiple_of(block);
        }
        if budget == 0 && offset + CHUNK < size {
            (offset, found) = (size - CHUNK, Contents::Blank);
            continue;
        }
        let len = CHUNK.min(allocated_to.min(size) - offset);
        channels.transfer(0, (Op::Read, offset), &buffer, 0..bytes(len));
        channels.finish().await.map_err(failed("read", device))?;
        let mut used =
            buffer[..bytes(len)].chunks(512).enumerate().filter(|(_, it)| *it != [0; 512]);
        // A lease block is not data: a spare gets its lease before its superblock.
        let data = used.find(|(_, sector)| {
            let is_lease = !wipe && lease::is_block(sector);
            found = if is_lease { Contents::Blank } else { found };
            !is_lease
        });
        if let Some((sector, _)) = data {
            if !wipe {
                return Ok(Contents::Data { at: offset + sector as u64 * 512 });
            }
            let request = channels.request(Op::WriteZeroes { len, unmap: true }, offset, 0);
            channels.submit(0, request);
            channels.finish().await.map_err(failed("wipe", device))?;
        }
        (offset, budget) = (offset + len, budget.saturating_sub(len));
        futures_lite::future::yield_now().await;
    }
    Ok(found)
}

/// Refuses a device that is not blank.
pub(super) async fn blank(
    channels: &mut MemberChannels,
    device: &Arc<Device>,
    budget: u64,
) -> Result<Contents, Error> {
    let mut stored = device.clone();
    while let Some(ciphertext) = stored.bdev.ciphertext() {
        stored = Member::new(&device.name, ciphertext).device().unwrap_or(stored);
    }
    let at = match contents(channels, &stored, budget, false).await? {
        Contents::Data { at } => at,
        // On an encrypted device, what was never written reads as noise.
        _ if !Arc::ptr_eq(&stored, device) => return Ok(Contents::Blank),
        blank => return Ok(blank),
    };
    let holds = match label(channels, device).await? {
        Ok(Label { table, .. }) => {
            format!("it is a member of the {} array {:032x}", table.geometry.level, table.array)
        }
        Err(Unlabelled::Damaged) => "it has a RAID superblock that is damaged".into(),
        Err(_) => match spdk_format(channels, device).await? {
            Some(what) => format!("it holds {what}, which is left untouched"),
            None => format!("it has data at byte {at}"),
        },
    };
    Err(Error::NotBlank { member: device.name.clone(), holds })
}

/// Names what SPDK has stored on a device, which its user may expect to be taken over.
async fn spdk_format(
    channels: &mut MemberChannels,
    device: &Arc<Device>,
) -> Result<Option<&'static str>, Error> {
    let len = bytes(device.size()).min(SIZE);
    let buffer = Buffer::new(len)?;
    channels.set(0, Some(device));
    channels.transfer(0, (Op::Read, 0), &buffer, 0..len);
    channels.finish().await.map_err(failed("read", device))?;
    Ok(match buffer.first_chunk() {
        Some(b"SPDKBLOB") => Some("an SPDK volume store"),
        Some(b"SPDKRAID") => Some("a member of an SPDK array"),
        _ => None,
    })
}
