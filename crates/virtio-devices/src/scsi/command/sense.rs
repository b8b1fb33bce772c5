//! Why a command ended in CHECK CONDITION (SPC-4, 4.5).

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{Immutable, IntoBytes};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
enum Key {
    NoSense = 0x0,
    NotReady = 0x2,
    MediumError = 0x3,
    HardwareError = 0x4,
    IllegalRequest = 0x5,
    UnitAttention = 0x6,
    DataProtect = 0x7,
    Miscompare = 0xe,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Detail {
    None,
    Information(u32),
    CdbByte(u16),
    ParameterByte(u16),
}

/// A sense key, with its additional sense code and qualifier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sense {
    key: Key,
    code: [u8; 2],
    detail: Detail,
}

const CURRENT_FIXED: u8 = 0x70;
const CURRENT_DESCRIPTOR: u8 = 0x72;
const VALID: u8 = 0x80;
const IN_CDB: u8 = 0x40;

/// Sense data in fixed format (4.5.3).
#[derive(Default, Immutable, IntoBytes)]
#[repr(C)]
struct Fixed {
    response_code: u8,
    obsolete: u8,
    key: u8,
    information: U32,
    additional_length: u8,
    command_specific: U32,
    code: [u8; 2],
    replaceable_unit: u8,
    pointer: FieldPointer,
}

/// The field pointer of sense data (4.5.2.4.2).
#[derive(Default, Immutable, IntoBytes)]
#[repr(C)]
struct FieldPointer {
    flags: u8,
    byte: U16,
}

/// How the two descriptors that we use start: type, length and flags (4.5.2.2, 4.5.2.4).
const INFORMATION_DESCRIPTOR: [u8; 4] = [0x00, 10, VALID, 0];
const POINTER_DESCRIPTOR: [u8; 4] = [0x02, 6, 0, 0];

impl Sense {
    pub(crate) const NONE: Self = Self::new(Key::NoSense, 0x00, 0x00);
    pub(crate) const STOPPED: Self = Self::new(Key::NotReady, 0x04, 0x02);
    pub(crate) const WRITE_ERROR: Self = Self::new(Key::MediumError, 0x0c, 0x00);
    pub(crate) const READ_ERROR: Self = Self::new(Key::MediumError, 0x11, 0x00);
    pub(crate) const INTERNAL_FAILURE: Self = Self::new(Key::HardwareError, 0x44, 0x00);
    pub(crate) const PARAMETER_LIST_LENGTH: Self = Self::new(Key::IllegalRequest, 0x1a, 0x00);
    pub(crate) const INVALID_OPCODE: Self = Self::new(Key::IllegalRequest, 0x20, 0x00);
    pub(crate) const OUT_OF_RANGE: Self = Self::new(Key::IllegalRequest, 0x21, 0x00);
    pub(crate) const NO_SUCH_LUN: Self = Self::new(Key::IllegalRequest, 0x25, 0x00);
    pub(crate) const CANNOT_SAVE: Self = Self::new(Key::IllegalRequest, 0x39, 0x00);
    pub(crate) const POWER_ON: Self = Self::new(Key::UnitAttention, 0x29, 0x00);
    pub(crate) const UNIT_RESET: Self = Self::new(Key::UnitAttention, 0x29, 0x03);
    pub(crate) const NEXUS_LOST: Self = Self::new(Key::UnitAttention, 0x29, 0x07);
    pub(crate) const CAPACITY_CHANGED: Self = Self::new(Key::UnitAttention, 0x2a, 0x09);
    pub(crate) const LUNS_CHANGED: Self = Self::new(Key::UnitAttention, 0x3f, 0x0e);
    pub(crate) const WRITE_PROTECTED: Self = Self::new(Key::DataProtect, 0x27, 0x00);
    pub(crate) const SOFTWARE_PROTECTED: Self = Self::new(Key::DataProtect, 0x27, 0x02);
    pub(crate) const NO_SPACE: Self = Self::new(Key::DataProtect, 0x27, 0x07);

    const fn new(key: Key, code: u8, qualifier: u8) -> Self {
        Self { key, code: [code, qualifier], detail: Detail::None }
    }

    /// INVALID FIELD IN CDB, for the field that starts at `byte`.
    pub(crate) fn in_cdb(byte: usize) -> Self {
        let detail = u16::try_from(byte).map_or(Detail::None, Detail::CdbByte);
        Self { detail, ..Self::new(Key::IllegalRequest, 0x24, 0x00) }
    }

    /// INVALID FIELD IN PARAMETER LIST, for the field that starts at `byte`.
    pub(crate) fn in_parameters(byte: usize) -> Self {
        let detail = u16::try_from(byte).map_or(Detail::None, Detail::ParameterByte);
        Self { detail, ..Self::new(Key::IllegalRequest, 0x26, 0x00) }
    }

    /// The medium differs from the driver's data, first at this offset.
    pub(crate) fn miscompare(offset: usize) -> Self {
        let detail = u32::try_from(offset).map_or(Detail::None, Detail::Information);
        Self { detail, ..Self::new(Key::Miscompare, 0x1d, 0x00) }
    }

    pub(crate) fn is_attention(self) -> bool {
        self.key == Key::UnitAttention
    }

    /// The additional sense code and its qualifier.
    pub(crate) fn code(self) -> [u8; 2] {
        self.code
    }

    /// The sense data, in descriptor format or in fixed format.
    pub(crate) fn encode(self, descriptors: bool) -> Vec<u8> {
        let (information, pointer) = match self.detail {
            Detail::None => (None, None),
            Detail::Information(value) => (Some(value), None),
            Detail::CdbByte(byte) => (None, Some((VALID | IN_CDB, byte))),
            Detail::ParameterByte(byte) => (None, Some((VALID, byte))),
        };
        let pointer = pointer.map(|(flags, byte)| FieldPointer { flags, byte: byte.into() });
        if !descriptors {
            let fixed = Fixed {
                response_code: CURRENT_FIXED | information.map_or(0, |_| VALID),
                key: self.key as u8,
                information: information.unwrap_or(0).into(),
                additional_length: 10,
                code: self.code,
                pointer: pointer.unwrap_or_default(),
                ..Fixed::default()
            };
            return fixed.as_bytes().into();
        }
        let descriptor = match (information, pointer) {
            (Some(value), _) => {
                [&INFORMATION_DESCRIPTOR, U64::new(value.into()).as_bytes()].concat()
            }
            (_, Some(pointer)) => [&POINTER_DESCRIPTOR, pointer.as_bytes(), &[0]].concat(),
            _ => Vec::new(),
        };
        let ([code, qualifier], length) = (self.code, super::length(descriptor.len()));
        let header = [CURRENT_DESCRIPTOR, self.key as u8, code, qualifier, 0, 0, 0, length];
        [&header[..], &descriptor].concat()
    }
}
