//! A port's counters.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

macro_rules! reasons {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// Why a frame was dropped. It counts at the sender if no port was to get the frame, and
        /// otherwise at the port that did not.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum Reason {
            $($(#[$doc])* $variant,)*
        }

        impl Reason {
            pub(crate) const ALL: [Self; [$($name),*].len()] = [$(Self::$variant),*];

            /// The reason as one lower-case word, which never changes.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

reasons! {
    /// The port is set down, or nothing is attached to it.
    Down = "down",
    /// The receiver had no buffer.
    Full = "full",
    /// The receiver's ring is malformed, or its interface failed.
    Broken = "broken",
    /// The frame does not fit the receiver's buffers.
    SmallBuffer = "small_buffer",
    /// The frame is shorter than its Ethernet header.
    Runt = "runt",
    /// The frame is over the port's MTU.
    TooBig = "too_big",
    /// The request for a checksum or for segments does not fit the frame.
    BadOffload = "bad_offload",
    /// The source address is a group's, or all zeros.
    BadSource = "bad_source",
    /// The source address is not one of a locked port's, or is static at another port.
    Spoofed = "spoofed",
    /// The port does not carry the frame's VLAN, or a second tag would lead into another.
    Vlan = "vlan",
    /// Both ports are isolated.
    Isolated = "isolated",
    /// The destination is one that bridges keep to themselves, such as spanning tree's.
    LinkLocal = "link_local",
    /// The destination is at the port that the frame came from.
    SamePort = "same_port",
    /// The frame was to be flooded, and no other port that is up may have it.
    NoReceiver = "no_receiver",
    /// The port is over its limit of flooded frames.
    FloodLimit = "flood_limit",
    /// A mirror sent the frame.
    Mirror = "mirror",
    /// The kernel had no room for the frame before the switch could take it.
    Overrun = "overrun",
    /// The packet came to a tunnel from an address that is none of its peers.
    UnknownPeer = "unknown_peer",
    /// The packet's VXLAN or ESP header is malformed.
    BadHeader = "bad_header",
    /// No tunnel has the packet's VNI.
    UnknownVni = "unknown_vni",
    /// The packet came to a protected tunnel as plain VXLAN.
    Unprotected = "unprotected",
    /// The packet's sender has no key with its SPI.
    UnknownSpi = "unknown_spi",
    /// The packet's sequence number has been seen, or is too old to tell.
    Replayed = "replayed",
    /// The packet was changed on its way, or sealed with another key.
    Forged = "forged",
    /// The packet came to a tunnel that is over its rate.
    RateLimit = "rate_limit",
    /// The peer's keys are used up, or no more of their sequence numbers could be reserved.
    NoSequence = "no_sequence",
    /// The host cannot send to the peer.
    Unreachable = "unreachable",
}

/// A port's counters, at one moment. Bytes are those of whole frames, with no CRC.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortStats {
    /// Frames that came into the switch from the port, dropped ones included.
    pub frames_in: u64,
    /// The bytes of those frames.
    pub bytes_in: u64,
    /// Frames that left the switch by the port.
    pub frames_out: u64,
    /// The bytes of those frames.
    pub bytes_out: u64,
    /// Frames whose source could not be learned, since the port or the table was at its bound.
    pub unlearned: u64,
    /// Addresses that moved here from another port.
    pub moves: u64,
    /// Every reason, with the frames dropped for it.
    pub drops: Vec<(Reason, u64)>,
}

impl PortStats {
    /// The frames dropped for one reason.
    pub fn dropped(&self, reason: Reason) -> u64 {
        self.drops.iter().find(|(other, _)| *other == reason).map_or(0, |(_, count)| *count)
    }
}

/// Frames and their bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct FrameCount {
    pub(crate) frames: u64,
    pub(crate) bytes: u64,
}

impl FrameCount {
    #[inline(always)]
    pub(crate) fn add_frame(&mut self, bytes: usize) {
        self.frames += 1;
        self.bytes += bytes as u64;
    }
}

/// The counters of one direction of one queue.
#[derive(Debug, Default)]
pub(crate) struct QueueCounters {
    frames: AtomicU64,
    bytes: AtomicU64,
}

impl QueueCounters {
    #[inline]
    pub(crate) fn add(&self, count: FrameCount) {
        self.frames.fetch_add(count.frames, Relaxed);
        self.bytes.fetch_add(count.bytes, Relaxed);
    }

    /// Adds without an atomic operation, for a caller that holds the queue's lock.
    #[inline]
    pub(crate) fn add_locked(&self, count: FrameCount) {
        self.frames.store(self.frames.load(Relaxed) + count.frames, Relaxed);
        self.bytes.store(self.bytes.load(Relaxed) + count.bytes, Relaxed);
    }

    pub(crate) fn add_to(&self, frames: &mut u64, bytes: &mut u64) {
        *frames += self.frames.load(Relaxed);
        *bytes += self.bytes.load(Relaxed);
    }
}

/// The rare events, which are counted for a whole port.
#[derive(Debug, Default)]
#[repr(align(64))]
pub(crate) struct Events {
    drops: [AtomicU64; Reason::ALL.len()],
    pub(crate) unlearned: AtomicU64,
    pub(crate) moves: AtomicU64,
}

impl Events {
    #[cold]
    pub(crate) fn dropped(&self, reason: Reason, frames: u64) {
        self.drops[reason as usize].fetch_add(frames, Relaxed);
    }

    pub(crate) fn read(&self) -> PortStats {
        PortStats {
            drops: Reason::ALL.map(|why| (why, self.drops[why as usize].load(Relaxed))).into(),
            unlearned: self.unlearned.load(Relaxed),
            moves: self.moves.load(Relaxed),
            ..PortStats::default()
        }
    }
}
