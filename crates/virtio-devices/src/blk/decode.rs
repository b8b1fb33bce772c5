//! From a chain's bytes to a block request, wherever the driver put the descriptors' borders.

use bdev::{Op, Request};
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_T_DISCARD, VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_IN,
    VIRTIO_BLK_T_OUT, VIRTIO_BLK_T_WRITE_ZEROES, VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP,
};
use virtq::Chain;

use super::device::MAX_EXTENT_SECTORS;
use super::wire::{Extent, Header, Sectors, Status};

/// What a well-formed chain asks for.
pub(super) enum Command {
    /// The request has been filled in.
    Io,
    Identify,
}

/// The header is read once, so the guest cannot change what was checked.
#[inline(always)]
pub(super) fn decode(chain: &Chain, request: &mut Request) -> Result<Command, Status> {
    let (readable, writable) = (chain.readable(), chain.writable());
    let status_at = writable.len().checked_sub(size_of::<Status>()).ok_or(Status::IoError)?;
    let header: Header = readable.read(0)?;
    let offset = Sectors(header.sector.get()).bytes();
    let body = size_of::<Header>()..readable.len();
    match header.kind.get() {
        // Data on the wrong side would make an empty request, and pass for a success.
        VIRTIO_BLK_T_IN if !body.is_empty() => return Err(Status::IoError),
        VIRTIO_BLK_T_OUT if status_at > 0 => return Err(Status::IoError),
        VIRTIO_BLK_T_IN => {
            request.data_mut().assign(writable, 0..status_at)?;
            request.prepare(Op::Read, offset);
        }
        VIRTIO_BLK_T_OUT => {
            request.data_mut().assign(readable, body)?;
            request.prepare(Op::Write, offset);
        }
        VIRTIO_BLK_T_FLUSH => request.prepare(Op::Flush, 0),
        VIRTIO_BLK_T_GET_ID => return Ok(Command::Identify),
        kind @ (VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES) => {
            let extent: Extent = readable.read(body.start)?;
            if body.len() > size_of::<Extent>() {
                return Err(Status::Unsupported);
            }
            request.prepare(extent_op(kind, extent)?, Sectors(extent.sector.get()).bytes());
        }
        _ => return Err(Status::Unsupported),
    }
    Ok(Command::Io)
}

pub(super) fn is_flush(chain: &Chain) -> bool {
    chain.readable().read::<Header>(0).is_ok_and(|header| header.kind.get() == VIRTIO_BLK_T_FLUSH)
}

/// 5.2.6.2: an unknown flag is unsupported, and so is `unmap` on a discard.
fn extent_op(kind: u32, extent: Extent) -> Result<Op, Status> {
    let len = Sectors(extent.num_sectors.get().into()).bytes();
    let op = match (kind, extent.flags.get()) {
        (VIRTIO_BLK_T_DISCARD, 0) => Op::Discard { len },
        (VIRTIO_BLK_T_WRITE_ZEROES, 0) => Op::WriteZeroes { len, unmap: false },
        (VIRTIO_BLK_T_WRITE_ZEROES, VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP) => {
            Op::WriteZeroes { len, unmap: true }
        }
        _ => return Err(Status::Unsupported),
    };
    if extent.num_sectors.get() <= MAX_EXTENT_SECTORS { Ok(op) } else { Err(Status::IoError) }
}
