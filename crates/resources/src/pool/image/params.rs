//! The parameters and results of the `image_*` methods.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};

use engine::topology::Problem;

/// The most bytes in one call. It is qcow2's largest cluster, and in base64 it fits a message.
pub const WINDOW: usize = 2 << 20;

/// Zeros are left out in units of a pool's smallest cluster.
pub const GRAIN: usize = 16 << 10;

/// A volume or bdev.
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Transfer {
    pub pool: Option<String>,
    pub name: String,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Beginning {
    pub pool: Option<String>,
    pub name: String,
    pub size: u64,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Begun {
    /// What the calls that follow are to name.
    pub transfer: Transfer,
    pub size: u64,
    /// Whether it was made for the transfer, and is for `image_discard`.
    pub temporary: bool,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Writing {
    pub transfer: Transfer,
    pub pieces: Vec<Piece>,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Finishing {
    pub transfer: Transfer,
    #[serde(default)]
    pub snapshot: bool,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Reading {
    pub transfer: Transfer,
    pub offset: u64,
}

/// All between the offset that was asked for and `next` is in the pieces, or is zeros.
#[derive(Debug, Deserialize, Serialize)]
pub struct Read {
    pub pieces: Vec<Piece>,
    pub next: u64,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Piece {
    pub offset: u64,
    /// In base64.
    data: String,
}

impl Piece {
    /// What is not zeros of `bytes`, which lie at `offset`.
    pub fn all_of(mut offset: u64, mut bytes: &[u8]) -> Vec<Self> {
        static ZEROS: [u8; GRAIN] = [0; GRAIN];
        let is_zeros = |grain: &&[u8]| **grain == ZEROS[..grain.len()];
        let mut pieces = Vec::new();
        while !bytes.is_empty() {
            let start = bytes.chunks(GRAIN).take_while(is_zeros).map(<[u8]>::len).sum();
            let grains = bytes[start..].chunks(GRAIN).take_while(|grain| !is_zeros(grain));
            let end = start + grains.map(<[u8]>::len).sum::<usize>();
            if start < end {
                let data = BASE64_STANDARD.encode(&bytes[start..end]);
                pieces.push(Self { offset: offset + start as u64, data });
            }
            (offset, bytes) = (offset + end as u64, &bytes[end..]);
        }
        pieces
    }

    pub fn bytes(&self) -> Result<Vec<u8>, Problem> {
        let decoded = BASE64_STANDARD.decode(&self.data);
        decoded.map_err(|error| Problem::new(format_args!("bad data: {error}"), "give base64"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_are_the_grains_that_hold_anything() {
        let mut bytes = vec![0; 5 * GRAIN + 512];
        for at in [GRAIN, 3 * GRAIN - 1, 5 * GRAIN + 511] {
            bytes[at] = 1;
        }
        let pieces = Piece::all_of(4096, &bytes);
        let places = pieces.iter().map(|it| (it.offset - 4096, it.bytes().unwrap().len()));
        assert_eq!(Vec::from_iter(places), [(GRAIN as u64, 2 * GRAIN), (5 * GRAIN as u64, 512)]);
        assert!(Piece::all_of(0, &[0; 100]).is_empty());
    }
}
