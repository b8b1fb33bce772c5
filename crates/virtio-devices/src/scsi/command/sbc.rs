//! The commands that reach a disk's data, as work for its bdev (SBC-3, 5).

use std::mem::offset_of;
use std::ops::Range;

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, KnownLayout};

use super::cdb::{FLAGS_AT, Fields};
use super::opcodes as op;
use super::{Action, Cdb, DataOut, Flag, Geometry, Sense, State};

/// The most bytes that one command transfers or verifies, which is what QEMU lets a guest ask for.
pub(super) const MAX_TRANSFER: u64 = 32 << 20;

/// The most bytes that one UNMAP or WRITE SAME covers.
pub(super) const MAX_EXTENT: u64 = 512 << 20;
pub(super) const MAX_UNMAP_RANGES: usize = 256;

/// The most bytes that COMPARE AND WRITE compares.
pub(crate) const MAX_COMPARE: usize = 128 << 10;

/// RDPROTECT and its like, which need protection information.
const PROTECT: u8 = 0xe0;
const FUA: u8 = 1 << 3;
const BYTCHK: u8 = 0b110;

/// WRITE SAME's flags (5.43, 5.44).
const ANCHOR: u8 = 1 << 4;
const UNMAP: u8 = 1 << 3;
const PBDATA_AND_LBDATA: u8 = 0b110;
const NO_DATA_OUT: u8 = 1 << 0;

/// What the medium is compared with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Check {
    /// The medium only has to be readable.
    Nothing,
    Data,
    /// One block, again and again.
    Block,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Kind {
    Read,
    Write,
    #[default]
    Flush,
    Discard,
    Zero {
        unmap: bool,
    },

    // The rest take several requests.
    FlushAndRead,
    /// Several ranges, which come beside the work.
    Unmap,
    /// Repeats one block.
    Fill,
    Verify(Check),
    WriteAndVerify(Check),
    CompareAndWrite,
    Or,
}

/// A valid command for the medium.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Work {
    pub(crate) kind: Kind,
    /// The bytes of the disk that the command may touch.
    pub(crate) bytes: Range<u64>,
    /// Whether the command's changes must be on stable storage when it completes.
    pub(crate) durable: bool,
    /// The bytes that the command puts in the driver's buffer if it reads, or else takes from there.
    pub(crate) data: usize,
}

impl Kind {
    #[inline]
    pub(crate) fn reads(self) -> bool {
        matches!(self, Self::Read | Self::FlushAndRead)
    }

    #[inline]
    pub(crate) fn is_one_request(self) -> bool {
        matches!(self, Self::Read | Self::Write | Self::Flush | Self::Discard | Self::Zero { .. })
    }
}

/// The header of UNMAP's parameter list (5.28.2).
#[derive(FromBytes)]
#[repr(C)]
struct UnmapHeader {
    data_length: U16,
    descriptors_length: U16,
    reserved: U32,
}

#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
struct UnmapDescriptor {
    lba: U64,
    blocks: U32,
    reserved: U32,
}

/// The longest parameter list that is looked at. A block is shorter.
pub(crate) const MAX_PARAMETERS: usize =
    size_of::<UnmapHeader>() + MAX_UNMAP_RANGES * size_of::<UnmapDescriptor>();

/// Decodes READ, WRITE and SYNCHRONIZE CACHE, which change no state. `None` for other commands.
#[inline(always)]
pub(crate) fn transfer(cdb: &Cdb, disk: Geometry, state: State) -> Option<Result<Work, Sense>> {
    let (kind, is_short) = match cdb.opcode() {
        op::READ_10 | op::READ_12 | op::READ_16 => (Kind::Read, false),
        op::WRITE_10 | op::WRITE_12 | op::WRITE_16 => (Kind::Write, false),
        op::READ_6 => (Kind::Read, true),
        op::WRITE_6 => (Kind::Write, true),
        op::SYNCHRONIZE_CACHE_10 | op::SYNCHRONIZE_CACHE_16 => {
            return Some(extent_only(cdb, disk, state).map(|()| Work::default()));
        }
        _ => return None,
    };
    let mut fields = match cdb.fields() {
        Ok(fields) => fields,
        Err(sense) => return Some(Err(sense)),
    };
    if is_short && fields.length == 0 {
        fields.length = 256;
    }
    let is_forced = kind == Kind::Read && fields.flags & FUA != 0 && state.has(Flag::CacheOn);
    Some(access(if is_forced { Kind::FlushAndRead } else { kind }, fields, disk, state))
}

/// Checks a command that names blocks, and is free to do nothing about them in particular.
pub(super) fn extent_only(cdb: &Cdb, disk: Geometry, state: State) -> Result<(), Sense> {
    let fields = cdb.fields()?;
    state.check_ready()?;
    disk.bytes(fields.lba, fields.length.into()).map(drop)
}

/// What all commands with an address and a transfer length must meet.
#[inline(always)]
fn access(kind: Kind, fields: Fields, disk: Geometry, state: State) -> Result<Work, Sense> {
    state.check_ready()?;
    if fields.flags & PROTECT != 0 {
        return Err(Sense::in_cdb(FLAGS_AT));
    }
    if !kind.reads() && !matches!(kind, Kind::Verify(_)) {
        state.check_writable()?;
    }
    let bytes = disk.bytes(fields.lba, fields.length.into())?;
    match usize::try_from(bytes.end - bytes.start) {
        Ok(data) if data as u64 <= MAX_TRANSFER => {
            let durable = fields.flags & FUA != 0 || !state.has(Flag::CacheOn);
            Ok(Work { kind, bytes, durable, data })
        }
        _ => Err(Sense::in_cdb(fields.length_at)),
    }
}

/// VERIFY (5.29), and WRITE AND VERIFY (5.36).
pub(super) fn verify(
    fields: Fields,
    writes: bool,
    disk: Geometry,
    state: State,
) -> Result<Work, Sense> {
    let check = match (fields.flags & BYTCHK) >> 1 {
        0 => Check::Nothing,
        1 => Check::Data,
        3 if !writes => Check::Block,
        _ => return Err(Sense::in_cdb(FLAGS_AT)),
    };
    let kind = if writes { Kind::WriteAndVerify(check) } else { Kind::Verify(check) };
    let work = access(kind, fields, disk, state)?;
    let data = match kind {
        Kind::Verify(Check::Nothing) => 0,
        Kind::Verify(Check::Block) => work.data.min(disk.block()),
        _ => work.data,
    };
    Ok(Work { data, durable: true, ..work })
}

/// COMPARE AND WRITE (5.2). Where the buffer has another size than the count says, its halves cannot
/// be told apart.
pub(super) fn compare_and_write(
    fields: Fields,
    out: DataOut<'_>,
    disk: Geometry,
    state: State,
) -> Result<Work, Sense> {
    let count = Fields { length: fields.length & 0xff, length_at: fields.length_at + 3, ..fields };
    let work = access(Kind::CompareAndWrite, count, disk, state)?;
    if work.data > MAX_COMPARE || out.len != 2 * work.data {
        return Err(Sense::in_cdb(count.length_at));
    }
    Ok(Work { data: out.len, ..work })
}

/// ORWRITE (5.7).
pub(super) fn or_write(fields: Fields, disk: Geometry, state: State) -> Result<Work, Sense> {
    access(Kind::Or, fields, disk, state)
}

/// WRITE SAME (5.43, 5.44). A count of 0 means all the rest of the disk.
pub(super) fn write_same(
    fields: Fields,
    is_long: bool,
    out: DataOut<'_>,
    disk: Geometry,
    state: State,
) -> Result<Work, Sense> {
    state.check_ready()?;
    let unknown = PROTECT | ANCHOR | PBDATA_AND_LBDATA | if is_long { 0 } else { NO_DATA_OUT };
    if fields.flags & unknown != 0 {
        return Err(Sense::in_cdb(FLAGS_AT));
    }
    state.check_writable()?;
    let rest = disk.blocks().saturating_sub(fields.lba).max(1);
    let bytes =
        disk.bytes(fields.lba, if fields.length == 0 { rest } else { fields.length.into() })?;
    let data = if fields.flags & NO_DATA_OUT == 0 { disk.block() } else { 0 };
    if bytes.end - bytes.start > MAX_EXTENT || out.len != data {
        return Err(Sense::in_cdb(fields.length_at));
    }
    let kind = if out.start.iter().all(|&byte| byte == 0) {
        Kind::Zero { unmap: fields.flags & UNMAP != 0 }
    } else {
        Kind::Fill
    };
    Ok(Work { kind, bytes, durable: !state.has(Flag::CacheOn), data })
}

/// UNMAP (5.28). Nothing is unmapped unless the whole list is valid.
pub(super) fn unmap(
    fields: Fields,
    out: DataOut<'_>,
    disk: Geometry,
    state: State,
) -> Result<Action, Sense> {
    const ANCHOR: u8 = 1 << 0;
    state.check_ready()?;
    if fields.flags & ANCHOR != 0 {
        return Err(Sense::in_cdb(FLAGS_AT));
    }
    state.check_writable()?;
    let data = fields.length as usize;
    if data == 0 {
        return Ok(Action::GOOD);
    }
    let (header, rest) = UnmapHeader::read_from_prefix(out.parameters(data)?)
        .map_err(|_| Sense::PARAMETER_LIST_LENGTH)?;
    let listed = usize::from(header.descriptors_length.get()).min(data - size_of_val(&header));
    let count = listed / size_of::<UnmapDescriptor>();
    let too_much = || Sense::in_parameters(offset_of!(UnmapHeader, descriptors_length));
    let (descriptors, _) =
        <[UnmapDescriptor]>::ref_from_prefix_with_elems(rest, count).map_err(|_| too_much())?;

    let bytes_of = |range: &UnmapDescriptor| disk.bytes(range.lba.get(), range.blocks.get().into());
    let (mut total, mut span) = (0, None::<Range<u64>>);
    for descriptor in descriptors {
        let bytes = bytes_of(descriptor)?;
        total += bytes.end - bytes.start;
        span = Some(span.map_or(bytes.clone(), |s| s.start.min(bytes.start)..s.end.max(bytes.end)));
    }
    if total > MAX_EXTENT {
        return Err(too_much());
    }
    let durable = !state.has(Flag::CacheOn);
    let work = Work { kind: Kind::Discard, bytes: span.unwrap_or_default(), durable, data };
    if count <= 1 {
        return Ok(Action::work(work));
    }
    let ranges = descriptors.iter().map(bytes_of).collect::<Result<_, _>>()?;
    Ok(Action::Work(Work { kind: Kind::Unmap, ..work }, ranges))
}
