//! What makes a RAID 1 a set of replicas.

use std::time::Duration;

use crate::{Error, Level};

const MAX_TIMEOUT: Duration = Duration::from_secs(3600);

/// How many members of a RAID 1 must have a write before it is acknowledged, and how long the
/// array waits for them.
///
/// A member that falls behind the quorum, or a remote one that fails, is set aside and catches up
/// by itself. The array starts only with enough members to be sure of every acknowledged write.
///
/// ```
/// use std::sync::Arc;
/// use bdev::{BlockSize, Ram};
/// use pmem_raid::{Array, Level, Member, Quorum};
///
/// let ram = |name| Ram::new(1 << 20, BlockSize::B512).map(|ram| Member::new(name, Arc::new(ram)));
/// let (a, b, c) = (ram("a")?, ram("b")?, ram("c")?);
/// drop(Array::options(Level::Raid1).quorum(Quorum::new(2)).open([a.clone(), b.clone(), c])?);
///
/// assert!(Array::options(Level::Raid1).open([a.clone()]).is_err());
/// Array::options(Level::Raid1).open([a, b])?.session()?.write(0, b"on two of three")?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Quorum {
    pub(crate) members: usize,
    pub(crate) max_lag: Duration,
    pub(crate) timeout: Duration,
    /// Whether the user has set the timeout.
    pub(crate) has_timeout: bool,
}

impl Quorum {
    /// A quorum of this many members.
    pub fn new(members: usize) -> Self {
        let (max_lag, timeout) = (Duration::from_millis(10), Duration::from_secs(30));
        Self { members, max_lag, timeout, has_timeout: false }
    }

    /// How long a write that has its quorum waits for another member, before that is set aside:
    /// 10 ms by default, and at most an hour.
    pub fn max_lag(self, max_lag: Duration) -> Self {
        Self { max_lag: max_lag.min(MAX_TIMEOUT), ..self }
    }

    /// How long a write waits for a quorum before it gets [`IoError::TimedOut`](bdev::IoError): at
    /// most an hour. By default it gets `Unavailable`, and may then be submitted again: after
    /// 30 s, or 250 ms if too few members are in reach.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: timeout.min(MAX_TIMEOUT), has_timeout: true, ..self }
    }

    /// Whether an array of this level with `count` members can have this quorum.
    #[doc(hidden)]
    pub fn check(self, level: Level, count: usize, atomic_sectors: bool) -> Result<(), Error> {
        let why = if level != Level::Raid1 {
            format!("a quorum is for raid1, not {level}")
        } else if atomic_sectors {
            "replicas have no atomic sectors; choose one of the two".into()
        } else if !(1..=count).contains(&self.members) {
            format!("it is {}, with {count} members; give from 1 to {count}", self.members)
        } else {
            return Ok(());
        };
        Err(Error::Quorum(why))
    }
}
