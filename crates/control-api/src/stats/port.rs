//! The counters of ports.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::RING_ERRORS;
use crate::{Custom, Table, measured};

measured! {
    /// The counters of a port of any kind. A counter that the daemon does not report reads as 0.
    #[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
    #[serde(default)]
    pub struct PortStats {
        /// Frames that came from the port into its switch.
        pub frames_in: u64 => counter("port_frames_in_total"),
        /// Bytes that came from the port into its switch.
        pub bytes_in: u64 => counter("port_bytes_in_total"),
        /// Frames that the switch delivered to the port.
        pub frames_out: u64 => counter("port_frames_out_total"),
        /// Bytes that the switch delivered to the port.
        pub bytes_out: u64 => counter("port_bytes_out_total"),
        /// Frames that were dropped at the port, for all reasons together.
        pub dropped: u64 => counter("port_dropped_total"),
        /// Frames that were dropped at the port, by reason.
        pub drops: Drops => counter("port_drops_total"),
        /// Frames from the port whose source address the switch had no room to learn.
        pub unlearned: u64 => counter("port_unlearned_total"),
        /// Times that a learned address moved to the port from another.
        pub moves: u64 => counter("port_moves_total"),
        /// Times that a queue could not start or had to stop.
        pub ring_errors: u64 => RING_ERRORS,
        /// The counters that only this kind of port has.
        #[serde(flatten)]
        pub custom: Custom => nested(),
    }
}

/// Every reason for a drop, with the frames that were dropped for it. In JSON this is an object.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Drops(pub Vec<(String, u64)>);

impl Drops {
    /// The frames that were dropped for `reason`.
    pub fn count(&self, reason: &str) -> u64 {
        self.0.iter().find(|(own, _)| own == reason).map_or(0, |&(_, count)| count)
    }
}

impl Serialize for Drops {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(reason, count)| (reason, count)))
    }
}

impl<'de> Deserialize<'de> for Drops {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let read =
            |(reason, count)| Ok((reason, u64::deserialize(count).map_err(D::Error::custom)?));
        Table::deserialize(deserializer)?.into_iter().map(read).collect::<Result<_, _>>().map(Self)
    }
}
