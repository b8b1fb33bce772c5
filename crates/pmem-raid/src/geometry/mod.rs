//! Where each byte of an array lies, and which members protect it.
//!
//! Members form *groups* that protect one another: all of them in RAID 1, 5 and 6, pairs in
//! RAID 10, and each by itself otherwise. A *row* is the same 4 KiB of every member of a group.

mod level;
mod mask;
mod roles;

use std::ops::Range;

pub use level::Level;
pub(crate) use mask::{Mask, bit, each};
pub(crate) use roles::Roles;

/// The bytes that a row has on each member.
pub(crate) const ROW: usize = 4096;
pub(crate) const ROW_BYTES: u64 = ROW as u64;
pub(crate) const MAX_MEMBERS: usize = 32;
pub(crate) const MAX_LANES: usize = 64;
pub(crate) const MAX_LANE_ROWS: usize = 64;
const MAX_STRIPE: u64 = 2 << 20;

/// Reads alternate between mirrors every this many bytes, which is what one page table maps.
const MIRROR_TURN: u64 = 2 << 20;

/// Where the logs' headers start: after two superblocks of two rows each.
pub(crate) const LOG_START: u64 = 4 * ROW_BYTES;

/// Converts a length or an index that is known to fit in memory.
#[inline]
#[expect(clippy::cast_possible_truncation, reason = "callers know")]
pub(crate) fn bytes(count: u64) -> usize {
    count as usize
}

pub(crate) fn is_stripe(bytes: u64) -> bool {
    bytes.is_power_of_two() && (ROW_BYTES..=MAX_STRIPE).contains(&bytes)
}

/// Everything about an array that never changes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Geometry {
    pub(crate) level: Level,
    /// The bytes that go to one member before the next gets any.
    pub(crate) stripe: u64,
    /// Each member's rows of data. They differ only in a linear array.
    pub(crate) rows: Vec<u64>,
    pub(crate) data_start: u64,
    /// How many *lanes* there are. A lane is a log that one transaction at a time has to itself.
    pub(crate) lanes: usize,
    /// The rows of payload that each lane holds on each member.
    pub(crate) lane_rows: usize,
}

/// Where a byte of the array lies.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub(crate) group: usize,
    /// The member that holds the byte, or the first of its mirrors.
    pub(crate) member: usize,
    /// The byte's offset from the start of the member's data.
    pub(crate) offset: u64,
    /// How many bytes from there on are contiguous on the member.
    pub(crate) room: u64,
}

impl Geometry {
    /// The layout of a new array on members of these sizes, or `None` if one is too small.
    /// The logs take a few percent of a small member, and at most 17 MiB.
    pub(crate) fn plan(level: Level, stripe: u64, sizes: &[u64]) -> Option<Self> {
        let least = *sizes.iter().min()?;
        let mut geometry = Self {
            level,
            stripe,
            rows: Vec::new(),
            data_start: 0,
            lanes: bytes(least >> 23).clamp(2, MAX_LANES),
            lane_rows: bytes(least >> 18).clamp(4, MAX_LANE_ROWS),
        };
        // Huge pages can map the data of a member that is large enough to spare the room.
        let alignment = if least >= 128 << 20 { MAX_STRIPE } else { stripe };
        geometry.data_start = geometry.payload(geometry.lanes).next_multiple_of(alignment);
        for &size in sizes {
            let size = if level == Level::Linear { size } else { least };
            let stripes = size.checked_sub(geometry.data_start)? / stripe;
            geometry.rows.push(stripes * (stripe / ROW_BYTES));
        }
        geometry.is_valid().then_some(geometry)
    }

    /// Whether all arithmetic on the geometry is safe. A stored geometry must pass this check.
    pub(crate) fn is_valid(&self) -> bool {
        const MAX_BYTES: u64 = 1 << 58;
        let fits = |&rows: &u64| {
            (1..MAX_BYTES / ROW_BYTES).contains(&rows)
                && (rows * ROW_BYTES).is_multiple_of(self.stripe)
                && (self.level == Level::Linear || rows == self.rows[0])
        };
        self.level.check_members(self.members()).is_ok()
            && is_stripe(self.stripe)
            && (1..=MAX_LANES).contains(&self.lanes)
            && (2..=MAX_LANE_ROWS).contains(&self.lane_rows)
            && (self.payload(self.lanes)..MAX_BYTES).contains(&self.data_start)
            && self.data_start.is_multiple_of(ROW_BYTES)
            && self.rows.iter().all(fits)
    }

    #[inline]
    pub(crate) fn members(&self) -> usize {
        self.rows.len()
    }

    #[inline]
    pub(crate) fn all(&self) -> Mask {
        Mask::MAX >> (MAX_MEMBERS - self.members())
    }

    /// How many members a group has.
    #[inline]
    pub(crate) fn width(&self) -> usize {
        match self.level {
            Level::Linear | Level::Raid0 => 1,
            Level::Raid10 => 2,
            Level::Raid1 | Level::Raid5 | Level::Raid6 => self.members(),
        }
    }

    pub(crate) fn groups(&self) -> Range<usize> {
        0..self.members() / self.width()
    }

    #[inline]
    pub(crate) fn group(&self, group: usize) -> Mask {
        Mask::MAX >> (MAX_MEMBERS - self.width()) << (group * self.width())
    }

    #[inline]
    pub(crate) fn parities(&self) -> usize {
        match self.level {
            Level::Raid5 => 1,
            Level::Raid6 => 2,
            _ => 0,
        }
    }

    /// How many members of each group it takes to reconstruct the rest.
    pub(crate) fn needed(&self) -> usize {
        if self.parities() == 0 { 1 } else { self.members() - self.parities() }
    }

    /// Whether these members hold all the data.
    pub(crate) fn survives_on(&self, members: Mask) -> bool {
        self.groups().all(|n| (members & self.group(n)).count_ones() as usize >= self.needed())
    }

    pub(crate) fn capacity(&self) -> u64 {
        let rows = self.groups().map(|group| self.rows[group * self.width()]).sum::<u64>();
        rows * self.needed() as u64 * ROW_BYTES
    }

    /// The bytes that a device needs to be `member`.
    pub(crate) fn member_size(&self, member: usize) -> u64 {
        self.data_start + self.rows[member] * ROW_BYTES
    }

    /// Finds a byte of the array. `offset` is within the array.
    #[inline]
    pub(crate) fn locate(&self, mut offset: u64) -> Place {
        let (shift, members) = (self.stripe.trailing_zeros(), self.members() as u64);
        let (chunk, within) = (offset >> shift, offset & (self.stripe - 1));
        let striped = |across: u64| (bytes(chunk % across), (chunk / across) << shift | within);
        let room = self.stripe - within;
        match self.level {
            Level::Linear => {
                let mut member = 0;
                while let Some(rest) = offset.checked_sub(self.rows[member] * ROW_BYTES) {
                    (member, offset) = (member + 1, rest);
                }
                Place {
                    group: member,
                    member,
                    offset,
                    room: self.rows[member] * ROW_BYTES - offset,
                }
            }
            Level::Raid1 => {
                Place { group: 0, member: 0, offset, room: MIRROR_TURN - offset % MIRROR_TURN }
            }
            Level::Raid0 => {
                let (member, offset) = striped(members);
                Place { group: member, member, offset, room }
            }
            Level::Raid10 => {
                let (group, offset) = striped(members / 2);
                Place { group, member: 2 * group, offset, room }
            }
            Level::Raid5 | Level::Raid6 => {
                let (unit, offset) = striped(members - self.parities() as u64);
                Place { group: 0, member: self.roles(offset / ROW_BYTES).data(unit), offset, room }
            }
        }
    }

    /// Without redundancy: how many of the array's first `offset` bytes lie on `member`.
    pub(crate) fn share(&self, member: usize, offset: u64) -> u64 {
        if self.level == Level::Linear {
            let before = self.rows[..member].iter().sum::<u64>() * ROW_BYTES;
            return offset.saturating_sub(before).min(self.rows[member] * ROW_BYTES);
        }
        let round = self.stripe * self.members() as u64;
        let last = (offset % round).saturating_sub(self.stripe * member as u64).min(self.stripe);
        offset / round * self.stripe + last
    }

    /// The bytes of `member` that hold or protect a range of the array, and at most two stripes more.
    pub(crate) fn cover(&self, member: usize, range: Range<u64>) -> Range<u64> {
        let (start, end) = (range.start.min(self.capacity()), range.end.min(self.capacity()));
        let round = self.stripe * (self.groups().len() * self.needed()) as u64;
        let (start, end) = match self.level {
            Level::Linear | Level::Raid0 => (self.share(member, start), self.share(member, end)),
            _ if self.level == Level::Raid1 || start >= end => (start, end),
            _ => (start / round * self.stripe, end.div_ceil(round) * self.stripe),
        };
        self.data_start + start..self.data_start + end
    }

    /// With redundancy: the largest part of a range of the array that fills the same rows of every
    /// group, and those rows.
    pub(crate) fn whole_rows(&self, range: Range<u64>) -> Option<(Range<u64>, Range<u64>)> {
        let across = (self.groups().len() * self.needed()) as u64;
        let unit = if across == 1 { ROW_BYTES } else { self.stripe * across };
        let (start, end) = (range.start.next_multiple_of(unit), range.end / unit * unit);
        let row = |offset| offset / across / ROW_BYTES;
        (start < end).then(|| (start..end, row(start)..row(end)))
    }

    /// The member to read `place` from: one of `readable`, and of `near` if possible.
    #[inline]
    pub(crate) fn source(&self, place: &Place, readable: Mask, near: Mask) -> Option<usize> {
        if !matches!(self.level, Level::Raid1 | Level::Raid10) {
            return (readable & bit(place.member) != 0).then_some(place.member);
        }
        let copies = self.group(place.group) & readable;
        let copies = if copies & near == 0 { copies } else { copies & near };
        let turn = (place.offset / MIRROR_TURN).checked_rem(copies.count_ones().into())?;
        each(copies).nth(bytes(turn))
    }

    /// Which member holds what in `row` of a parity array.
    #[inline]
    pub(crate) fn roles(&self, row: u64) -> Roles {
        let stripe = (row * ROW_BYTES) >> self.stripe.trailing_zeros();
        Roles::in_stripe(stripe, self.members(), self.parities())
    }

    /// The member offset of one of a lane's two headers.
    #[inline]
    pub(crate) fn header(&self, lane: usize, nth: usize) -> u64 {
        LOG_START + ((2 * lane + nth) * ROW) as u64
    }

    /// The member offset of the lease block. The block is in the padding, or else the last row of
    /// the last lane.
    pub(crate) fn lease(&self) -> u64 {
        self.data_start - ROW_BYTES
    }

    /// The most rows that a transaction logs, so that none reaches the lease block.
    #[inline]
    pub(crate) fn transaction_rows(&self) -> usize {
        self.lane_rows - usize::from(self.lease() < self.payload(self.lanes))
    }

    /// Where the first byte of a row is in the array, for one of its units of data.
    pub(crate) fn array_offset(&self, group: usize, unit: usize, row: u64) -> u64 {
        let (offset, across) = (row * ROW_BYTES, self.groups().len() * self.needed());
        let chunk = offset / self.stripe * across as u64 + (group + unit) as u64;
        chunk * self.stripe + offset % self.stripe
    }

    /// The member offset of a lane's payload.
    #[inline]
    pub(crate) fn payload(&self, lane: usize) -> u64 {
        self.header(self.lanes, 0) + (lane * self.lane_rows * ROW) as u64
    }
}
