//! The `switch_*` methods: a switch's addresses, and a port's frames as a pcap stream.

use serde::{Deserialize, Serialize};

use super::Method;

/// Lists the addresses that switches know.
pub const FDB: Method<FdbParams, Vec<FdbEntry>> = Method::new("switch_fdb");
/// Starts a capture, and gives the pcap file's header.
pub const CAPTURE_START: Method<StartParams, CaptureData> = Method::new("switch_capture_start");
/// Gives the whole records that a capture has made since the last call.
pub const CAPTURE_READ: Method<CaptureParams, CaptureData> = Method::new("switch_capture_read");
/// Ends a capture, and says whether it was running.
pub const CAPTURE_STOP: Method<CaptureParams, bool> = Method::new("switch_capture_stop");

/// The parameters of [`FDB`].
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct FdbParams {
    /// The one switch to list, and not all.
    #[serde(default)]
    pub switch: Option<String>,
    /// Whether to forget the learned addresses first.
    #[serde(default)]
    pub flush: bool,
}

/// An address that a switch knows.
#[derive(Debug, Deserialize, Serialize)]
pub struct FdbEntry {
    /// The switch.
    pub switch: String,
    /// The port that the address is at.
    pub port: String,
    /// The VLAN, where 0 is the default network. A static address on a trunk is in all, and has none.
    pub vlan: Option<u16>,
    /// The MAC address.
    pub mac: String,
    /// Whether the address is from the port's `macs` key, and not learned.
    #[serde(rename = "static")]
    pub is_static: bool,
    /// The time since a learned address was last seen.
    pub age_seconds: Option<u64>,
}

/// The parameters of [`CAPTURE_START`].
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct StartParams {
    /// The port.
    pub port: String,
    /// The most bytes kept of each frame.
    #[serde(default)]
    pub snap_len: Option<u32>,
}

/// The parameters of [`CAPTURE_READ`] and [`CAPTURE_STOP`].
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct CaptureParams {
    /// The number that [`CAPTURE_START`] gave.
    pub capture: u64,
}

/// The next bytes of a pcap stream.
#[derive(Debug, Deserialize, Serialize)]
pub struct CaptureData {
    /// The capture's number.
    pub capture: u64,
    /// The bytes, in base64.
    pub data: String,
    /// The frames left out so far, because they were not read in time.
    pub missed: u64,
}
