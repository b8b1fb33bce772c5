//! The two layouts of ring, behind one trait.

use guest_mem::{DirtyLog, View};

use crate::packed::Packed;
use crate::split::Split;
use crate::{Chain, ChainId, Layout, Position, QueueConfig, RingError};

/// One layout of ring.
pub(crate) trait Ring {
    /// Starts a burst of at most `max` chains, and returns how many there may be.
    fn begin_burst(&mut self, max: usize) -> Result<usize, RingError>;

    /// Starts loading the indirect tables of the burst's `count` chains.
    #[inline]
    fn prefetch_tables(&self, _count: usize, _memory: &View) {}

    /// Starts loading what the next [`publish`](Self::publish) and the burst after it touch.
    #[inline]
    fn prefetch_turnaround(&self) {}

    /// Fills `chain` with the next one. An error, or false for none, leaves the ring as it was.
    fn pop(&mut self, chain: &mut Chain, memory: &View) -> Result<bool, RingError>;

    /// Returns these chains, of which there is at least one, to the driver.
    fn publish(&mut self, chains: &[Chain], ids: &[ChainId], dirty: Option<&DirtyLog>);

    /// Makes these chains available again from the used position on, and after them those that
    /// are still to be popped from the in-flight log. Together they are all that is in flight.
    fn put_back(&mut self, chains: &[Chain], ids: &[ChainId], dirty: Option<&DirtyLog>);

    /// The chains that the in-flight log had, and that are still to be popped.
    fn replays(&self) -> usize;

    fn has_available(&self) -> bool;

    fn set_notifications(&mut self, wanted: bool, dirty: Option<&DirtyLog>);

    /// Whether the driver asked to hear of anything published since the last call.
    fn wants_interrupt(&mut self) -> bool;

    fn position(&self) -> Position;
}

#[derive(Debug)]
pub(crate) enum AnyRing {
    Split(Split),
    Packed(Packed),
}

impl AnyRing {
    pub(crate) fn new(config: &QueueConfig, memory: &View) -> Result<Self, RingError> {
        match config.layout() {
            Layout::Split => Split::new(config, memory).map(Self::Split),
            Layout::Packed => Packed::new(config, memory).map(Self::Packed),
        }
    }
}

/// Runs `$body` with `$name` as the ring's own type.
macro_rules! with_ring {
    ($ring:expr, $name:ident => $body:expr) => {
        match $ring {
            AnyRing::Split($name) => $body,
            AnyRing::Packed($name) => $body,
        }
    };
}
pub(crate) use with_ring;
