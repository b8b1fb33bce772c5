//! Compressed clusters.

use structured_zstd::decoding::{FrameDecoder, find_frame_compressed_size};
use zlib_rs::{Inflate, InflateFlush};

/// The largest window of deflate. QEMU's is smaller.
const WINDOW_BITS: u8 = 15;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Compression {
    /// Raw deflate, which QEMU calls zlib although it has no zlib header.
    Deflate,
    Zstd,
}

/// A decompressor, which keeps its tables from one cluster to the next.
pub(super) enum Decompressor {
    Deflate(Box<Inflate>),
    Zstd(Box<FrameDecoder>),
}

impl Decompressor {
    pub(super) fn new(compression: Compression) -> Self {
        match compression {
            Compression::Deflate => Self::Deflate(Inflate::new(false, WINDOW_BITS).into()),
            Compression::Zstd => Self::Zstd(FrameDecoder::new().into()),
        }
    }

    /// Fills all of `cluster`, or returns `None`. Other bytes may follow the compressed ones,
    /// since their length is known only to a sector.
    pub(super) fn expand(&mut self, mut compressed: &[u8], mut cluster: &mut [u8]) -> Option<()> {
        match self {
            Self::Deflate(state) => {
                state.reset(false);
                state.decompress(compressed, cluster, InflateFlush::Finish).ok()?;
                (state.total_out() == cluster.len() as u64).then_some(())
            }
            Self::Zstd(decoder) => {
                // A cluster may be several frames, of which none reaches past its end.
                while !cluster.is_empty() {
                    let len = find_frame_compressed_size(compressed).ok()?;
                    let count = decoder.decode_all(compressed.split_off(..len)?, cluster).ok()?;
                    cluster = cluster.get_mut(count..)?;
                }
                Some(())
            }
        }
    }
}
