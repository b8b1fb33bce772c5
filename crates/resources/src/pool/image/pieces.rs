//! A disk's bytes as the pieces that the `image_*` methods carry.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use control_api::Problem;
use control_api::methods::image::Piece;

/// Zeros are left out in units of a pool's smallest cluster.
pub(super) const GRAIN: usize = 16 << 10;

/// The parts of `bytes`, which lie at `offset`, that are not zeros.
pub fn encode(mut offset: u64, mut bytes: &[u8]) -> Vec<Piece> {
    static ZEROS: [u8; GRAIN] = [0; GRAIN];
    let is_zeros = |grain: &&[u8]| **grain == ZEROS[..grain.len()];
    let mut pieces = Vec::new();
    while !bytes.is_empty() {
        let start = bytes.chunks(GRAIN).take_while(is_zeros).map(<[u8]>::len).sum();
        let grains = bytes[start..].chunks(GRAIN).take_while(|grain| !is_zeros(grain));
        let end = start + grains.map(<[u8]>::len).sum::<usize>();
        if start < end {
            let data = BASE64_STANDARD.encode(&bytes[start..end]);
            pieces.push(Piece { offset: offset + start as u64, data });
        }
        (offset, bytes) = (offset + end as u64, &bytes[end..]);
    }
    pieces
}

/// A piece's bytes.
pub fn decode(piece: &Piece) -> Result<Vec<u8>, Problem> {
    let decoded = BASE64_STANDARD.decode(&piece.data);
    decoded.map_err(|error| Problem::new(format_args!("bad data: {error}"), "give base64"))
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
        let pieces = encode(4096, &bytes);
        let places = pieces.iter().map(|it| (it.offset - 4096, decode(it).unwrap().len()));
        assert_eq!(Vec::from_iter(places), [(GRAIN as u64, 2 * GRAIN), (5 * GRAIN as u64, 512)]);
        assert!(encode(0, &[0; 100]).is_empty());
    }
}
