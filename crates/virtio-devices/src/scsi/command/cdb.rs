//! Command descriptor blocks, and the four layouts that most commands share (SPC-4, 4.2.5).

use std::mem::offset_of;

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, IntoBytes};

use super::Sense;

/// Asks for auto contingent allegiance, which we do not have.
const NACA: u8 = 1 << 2;

/// A command, padded to the longest that a disk knows.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes)]
#[repr(transparent)]
pub(crate) struct Cdb(pub(crate) [u8; 16]);

#[derive(FromBytes)]
#[repr(C)]
struct Six {
    opcode: u8,
    lba: [u8; 3],
    length: u8,
    control: u8,
}

#[derive(FromBytes)]
#[repr(C)]
struct Long<Lba, const GAP: usize, Length, const TAIL: usize> {
    opcode: u8,
    flags: u8,
    lba: Lba,
    gap: [u8; GAP],
    length: Length,
    tail: [u8; TAIL],
    control: u8,
}

type Ten = Long<U32, 1, U16, 0>;
type Twelve = Long<U32, 0, U32, 1>;
type Sixteen = Long<U64, 0, U32, 1>;

/// The fields that the four layouts have in common.
#[derive(Clone, Copy, Debug)]
pub(super) struct Fields {
    /// The byte after the operation code, or 0 where that is part of the address.
    pub(super) flags: u8,
    pub(super) lba: u64,
    /// Blocks to transfer, or bytes of a parameter list or of a reply.
    pub(super) length: u32,
    /// Where `length` is, for errors.
    pub(super) length_at: usize,
}

/// Where `Fields::flags` is.
pub(super) const FLAGS_AT: usize = 1;

impl Cdb {
    #[inline]
    pub(super) fn opcode(&self) -> u8 {
        self.0[0]
    }

    pub(super) fn service_action(&self) -> u8 {
        self.0[FLAGS_AT] & 0x1f
    }

    /// The first bytes of the block, as a command's own structure.
    #[inline(always)]
    pub(super) fn view<T: FromBytes>(&self) -> T {
        const { assert!(size_of::<T>() <= size_of::<Self>()) };
        T::read_from_prefix(&self.0).map_or_else(|_| T::new_zeroed(), |(value, _)| value)
    }

    /// Reads the block in the layout that its operation code's group gives.
    #[inline(always)]
    pub(super) fn fields(&self) -> Result<Fields, Sense> {
        macro_rules! long {
            ($layout:ty) => {{
                let cdb: $layout = self.view();
                let fields = Fields {
                    flags: cdb.flags,
                    lba: cdb.lba.get().into(),
                    length: cdb.length.get().into(),
                    length_at: offset_of!($layout, length),
                };
                (fields, cdb.control, offset_of!($layout, control))
            }};
        }
        let (fields, control, control_at) = match self.opcode() >> 5 {
            0 => {
                let Six { lba: [high, middle, low], length, control, .. } = self.view();
                let lba = u32::from_be_bytes([0, high & 0x1f, middle, low]).into();
                let length_at = offset_of!(Six, length);
                let fields = Fields { flags: 0, lba, length: length.into(), length_at };
                (fields, control, offset_of!(Six, control))
            }
            1 | 2 => long!(Ten),
            4 => long!(Sixteen),
            5 => long!(Twelve),
            _ => return Err(Sense::INVALID_OPCODE),
        };
        if control & NACA == 0 { Ok(fields) } else { Err(Sense::in_cdb(control_at)) }
    }
}
