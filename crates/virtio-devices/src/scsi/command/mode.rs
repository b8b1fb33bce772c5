//! MODE SENSE, MODE SELECT and the mode pages (SPC-4, 6.11 to 6.14 and 7.5; SBC-3, 6.5).

use std::mem::offset_of;

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::cdb::FLAGS_AT;
use super::{Action, Cdb, Disk, Flag, Geometry, Sense, State, Work, length};

/// A page, with each flag that a driver can change at its byte and bit.
struct Page {
    /// The page with all its changeable flags clear. It starts with its code and its length.
    bytes: &'static [u8],
    changeable: &'static [(Flag, usize, u8)],
}

const CACHING: u8 = 0x08;
const WCE_AT: usize = 2;
const PAGES: [Page; 4] = [
    // Read-write error recovery: AWRE and ARRE.
    Page { bytes: &[0x01, 10, 0xc0, 0, 0, 0, 0, 0, 0, 0, 0, 0], changeable: &[] },
    Page {
        bytes: &[CACHING, 18, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0],
        changeable: &[(Flag::CacheOn, WCE_AT, 1 << 2)],
    },
    // Control: GLTSD, commands may be reordered, and BUSY may last.
    Page {
        bytes: &[0x0a, 10, 0x02, 0x10, 0, 0, 0, 0, 0xff, 0xff, 0, 0],
        changeable: &[(Flag::DescriptorSense, 2, 1 << 2), (Flag::Protected, 4, 1 << 3)],
    },
    // Informational exceptions: disabled.
    Page { bytes: &[0x1c, 10, 0x08, 0, 0, 0, 0, 0, 0, 0, 0, 0], changeable: &[] },
];
const PAGE_HEADER: usize = 2;
const ALL_PAGES: u8 = 0x3f;
const ALL_SUBPAGES: u8 = 0xff;
const SAVEABLE: u8 = 0x80;

#[derive(FromBytes)]
#[repr(C)]
struct ModeSense {
    opcode: u8,
    flags: u8,
    control_and_page: u8,
    subpage: u8,
}

const NO_BLOCK_DESCRIPTOR: u8 = 1 << 3;
const LONG_LBA_ACCEPTED: u8 = 1 << 4;
const CURRENT: u8 = 0;
const CHANGEABLE: u8 = 1;
const DEFAULT: u8 = 2;

/// MODE SELECT's flags.
const SAVE_PAGES: u8 = 1 << 0;
const PAGE_FORMAT: u8 = 1 << 4;

/// The mode parameter header (7.5.5).
#[derive(Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct ShortHeader {
    data_length: u8,
    medium_type: u8,
    device_specific: u8,
    descriptors_length: u8,
}

#[derive(Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct LongHeader {
    data_length: U16,
    medium_type: u8,
    device_specific: u8,
    long_lba: u8,
    reserved: u8,
    descriptors_length: U16,
}

const WRITE_PROTECTED: u8 = 1 << 7;
const DPO_AND_FUA: u8 = 1 << 4;

impl Page {
    fn code(&self) -> u8 {
        self.bytes[0]
    }

    fn with(&self, state: State) -> Vec<u8> {
        let mut bytes = self.bytes.to_vec();
        for &(_, at, bit) in self.changeable.iter().filter(|(flag, ..)| state.has(*flag)) {
            bytes[at] |= bit;
        }
        bytes
    }

    fn mask(&self) -> Vec<u8> {
        let mut bytes = self.bytes.to_vec();
        bytes[PAGE_HEADER..].fill(0);
        self.changeable.iter().for_each(|&(_, at, bit)| bytes[at] |= bit);
        bytes
    }
}

/// The block descriptor (SBC-3, 6.5.2). Both kinds end in the block length.
fn block_descriptor(disk: Geometry, is_long: bool) -> Vec<u8> {
    let block = U32::new(length(disk.block()));
    if is_long {
        [U64::new(disk.blocks()).as_bytes(), &[0; 4], block.as_bytes()].concat()
    } else {
        [U32::new(disk.blocks().try_into().unwrap_or(u32::MAX)), block].as_bytes().into()
    }
}

pub(super) fn sense(
    cdb: &Cdb,
    is_long: bool,
    disk: &Disk<'_>,
    state: &mut State,
) -> Result<Vec<u8>, Sense> {
    let allocation = cdb.fields()?.length as usize;
    let cdb: ModeSense = cdb.view();
    let (control, code) = (cdb.control_and_page >> 6, cdb.control_and_page & ALL_PAGES);
    if code != ALL_PAGES && PAGES.iter().all(|page| page.code() != code) {
        return Err(Sense::in_cdb(offset_of!(ModeSense, control_and_page)));
    }
    if ![0, ALL_SUBPAGES].contains(&cdb.subpage) {
        return Err(Sense::in_cdb(offset_of!(ModeSense, subpage)));
    }
    let (mut current, mut defaults) = (*state, State::default());
    current.set_cache(state.cache().or(Some(disk.write_cache)));
    defaults.set_cache(Some(disk.write_cache));

    let long_lba = is_long && cdb.flags & LONG_LBA_ACCEPTED != 0;
    let mut body = match cdb.flags & NO_BLOCK_DESCRIPTOR {
        0 => block_descriptor(disk.geometry, long_lba),
        _ => Vec::new(),
    };
    let descriptors_length = body.len();
    let header = if is_long { size_of::<LongHeader>() } else { size_of::<ShortHeader>() };
    for page in PAGES.iter().filter(|page| [page.code(), ALL_PAGES].contains(&code)) {
        // A driver that only looks for write protection asks for all pages, and takes the header.
        if (control, page.code()) == (CURRENT, CACHING) && header + body.len() + WCE_AT < allocation
        {
            *state = current;
        }
        body.extend(match control {
            CURRENT => page.with(current),
            CHANGEABLE => page.mask(),
            DEFAULT => page.with(defaults),
            _ => return Err(Sense::CANNOT_SAVE),
        });
    }
    let device_specific = DPO_AND_FUA | state.check_writable().map_or(WRITE_PROTECTED, |()| 0);
    Ok(if is_long {
        let header = LongHeader {
            data_length: U16::new(length(size_of::<LongHeader>() - size_of::<U16>() + body.len())),
            device_specific,
            long_lba: (long_lba && descriptors_length > 0).into(),
            descriptors_length: U16::new(length(descriptors_length)),
            ..LongHeader::default()
        };
        [header.as_bytes(), &body].concat()
    } else {
        let header = ShortHeader {
            data_length: length(size_of::<ShortHeader>() - size_of::<u8>() + body.len()),
            device_specific,
            descriptors_length: length(descriptors_length),
            ..ShortHeader::default()
        };
        [header.as_bytes(), &body].concat()
    })
}

/// MODE SELECT, which changes nothing unless the whole list is valid. It ends in a flush, so that
/// nothing is left in a cache that was switched off or on a disk that was protected.
pub(super) fn select(
    cdb: &Cdb,
    is_long: bool,
    list: &[u8],
    disk: Geometry,
    state: &mut State,
) -> Result<Action, Sense> {
    let flags = cdb.0[FLAGS_AT];
    if flags & SAVE_PAGES != 0 {
        return Err(Sense::in_cdb(FLAGS_AT));
    }
    if list.is_empty() {
        return Ok(Action::GOOD);
    }
    let mut rest = after_descriptor(list, is_long, disk)?;
    if flags & PAGE_FORMAT == 0 && !rest.is_empty() {
        return Err(Sense::in_cdb(FLAGS_AT));
    }
    let mut wanted = *state;
    while let Some(&code) = rest.first() {
        let start = list.len() - rest.len();
        let page = PAGES.iter().find(|page| page.code() == code & !SAVEABLE);
        let page = page.ok_or(Sense::in_parameters(start))?;
        let (sent, mask);
        (sent, rest) =
            rest.split_at_checked(page.bytes.len()).ok_or(Sense::PARAMETER_LIST_LENGTH)?;
        mask = page.mask();
        let fixed = |at: usize| if at < PAGE_HEADER { u8::MAX } else { !mask[at] };
        if let Some(at) = (1..sent.len()).find(|&at| (sent[at] ^ page.bytes[at]) & fixed(at) != 0) {
            return Err(Sense::in_parameters(start + at));
        }
        for &(flag, at, bit) in page.changeable {
            match (flag, sent[at] & bit != 0) {
                (Flag::CacheOn, on) => wanted.set_cache(Some(on)),
                (flag, on) => wanted.set(flag, on),
            }
        }
    }
    *state = wanted;
    Ok(Action::work(Work { data: list.len(), ..Work::default() }))
}

/// The pages of a parameter list. A block descriptor may only repeat what the disk is.
fn after_descriptor(list: &[u8], is_long: bool, disk: Geometry) -> Result<&[u8], Sense> {
    let header = if is_long {
        let header = LongHeader::read_from_prefix(list).ok();
        header.map(|(h, rest)| (h.descriptors_length.get().into(), h.long_lba & 1 != 0, rest))
    } else {
        let header = ShortHeader::read_from_prefix(list).ok();
        header.map(|(h, rest)| (h.descriptors_length.into(), false, rest))
    };
    let (len, long_lba, rest) = header.ok_or(Sense::PARAMETER_LIST_LENGTH)?;
    let (sent, pages) = rest.split_at_checked(len).ok_or(Sense::PARAMETER_LIST_LENGTH)?;
    // A count of 0 blocks keeps the capacity.
    let allowed = [disk, Geometry { size: 0, ..disk }].map(|disk| block_descriptor(disk, long_lba));
    if sent.is_empty() || allowed.iter().any(|descriptor| descriptor == sent) {
        Ok(pages)
    } else {
        Err(Sense::in_parameters(list.len() - rest.len()))
    }
}
