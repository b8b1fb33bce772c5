//! Ethernet addresses.

use std::fmt;
use std::str::FromStr;

/// The bit that is sent first, which marks a group of stations.
const GROUP: u64 = 1;

/// 01:80:c2:00:00:0x, as held: a bridge never forwards to these (IEEE 802.1Q, table 8-1).
const LINK_LOCAL: u64 = 0x00c2_8001;
const LINK_LOCAL_MASK: u64 = 0xf0ff_ffff_ffff;

/// An Ethernet address.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct MacAddr(
    /// The first octet is the lowest, so that one load makes it.
    pub(crate) u64,
);

/// Text that is no Ethernet address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a MAC address is six pairs of hex digits, such as 02:00:00:00:00:01")]
#[non_exhaustive]
pub struct ParseMacError;

impl MacAddr {
    pub(crate) const MASK: u64 = (1 << 48) - 1;

    /// The octets, in the order in which they are sent.
    pub fn octets(self) -> [u8; 6] {
        let [octets @ .., _, _] = self.0.to_le_bytes();
        octets
    }

    /// Whether one station can have the address: it is neither a group's nor all zeros.
    #[inline]
    pub fn is_station(self) -> bool {
        !self.is_group() && self.0 != 0
    }

    #[inline]
    pub(crate) fn is_group(self) -> bool {
        self.0 & GROUP != 0
    }

    #[inline]
    pub(crate) fn is_link_local(self) -> bool {
        self.0 & LINK_LOCAL_MASK == LINK_LOCAL
    }
}

impl From<[u8; 6]> for MacAddr {
    fn from([a, b, c, d, e, f]: [u8; 6]) -> Self {
        Self(u64::from_le_bytes([a, b, c, d, e, f, 0, 0]))
    }
}

impl FromStr for MacAddr {
    type Err = ParseMacError;

    fn from_str(text: &str) -> Result<Self, ParseMacError> {
        let octet = |pair: &str| {
            let is_hex = pair.len() == 2 && pair.bytes().all(|digit| digit.is_ascii_hexdigit());
            u8::from_str_radix(pair, 16).ok().filter(|_| is_hex)
        };
        let octets: Option<Vec<_>> = text.split([':', '-']).map(octet).collect();
        let octets = octets.and_then(|octets| <[u8; 6]>::try_from(octets).ok());
        octets.map(Self::from).ok_or(ParseMacError)
    }
}

impl fmt::Display for MacAddr {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b, c, d, e, f] = self.octets();
        write!(out, "{a:02x}:{b:02x}:{c:02x}:{d:02x}:{e:02x}:{f:02x}")
    }
}

impl fmt::Debug for MacAddr {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_six_pairs_of_hex_digits_parse() {
        assert_eq!(
            "02-AB-00-00-00-0f".parse::<MacAddr>().unwrap().to_string(),
            "02:ab:00:00:00:0f"
        );
        for bad in
            ["", "02:00:00:00:00", "02:00:00:00:00:00:00", "2:0:0:0:0:1", "+2:00:00:00:00:01"]
        {
            assert_eq!(bad.parse::<MacAddr>(), Err(ParseMacError), "{bad}");
        }
    }
}
