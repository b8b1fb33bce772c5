//! The levels, and how many members each takes.

use std::fmt;

use super::MAX_MEMBERS;
use crate::Error;

/// How an array lays out and protects its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Level {
    /// One member after the other.
    Linear,
    /// Stripes.
    Raid0,
    /// Every member is a copy.
    Raid1,
    /// Stripes with parity, which survive the loss of one member.
    Raid5,
    /// Stripes with two parities, which survive the loss of two.
    Raid6,
    /// Stripes over mirrored pairs.
    Raid10,
}

impl Level {
    /// Whether an array of this level can have `count` members.
    #[doc(hidden)]
    pub fn check_members(self, count: usize) -> Result<(), Error> {
        let least = match self {
            Self::Linear | Self::Raid0 => 1,
            Self::Raid1 => 2,
            Self::Raid5 => 3,
            Self::Raid6 | Self::Raid10 => 4,
        };
        let paired = self != Self::Raid10 || count.is_multiple_of(2);
        if (least..=MAX_MEMBERS).contains(&count) && paired {
            Ok(())
        } else {
            Err(Error::MemberCount { level: self, least, count })
        }
    }

    /// Whether an array of this level survives the loss of a member.
    pub fn is_redundant(self) -> bool {
        !matches!(self, Self::Linear | Self::Raid0)
    }
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Linear => "linear",
            Self::Raid0 => "raid0",
            Self::Raid1 => "raid1",
            Self::Raid5 => "raid5",
            Self::Raid6 => "raid6",
            Self::Raid10 => "raid10",
        })
    }
}
