//! Compressed clusters.

use std::io::Read;

use miniz_oxide::inflate::TINFLStatus;
use miniz_oxide::inflate::core::inflate_flags::TINFL_FLAG_USING_NON_WRAPPING_OUTPUT_BUF;
use miniz_oxide::inflate::core::{DecompressorOxide, decompress};
use ruzstd::decoding::StreamingDecoder;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Compression {
    /// Raw deflate, which QEMU calls zlib although it has no zlib header.
    Deflate,
    Zstd,
}

impl Compression {
    /// Fills all of `cluster`, or returns `None`. Other bytes may follow the compressed ones,
    /// since their length is known only to a sector.
    pub(super) fn expand(self, mut compressed: &[u8], mut cluster: &mut [u8]) -> Option<()> {
        if self == Self::Deflate {
            let (mut state, flags) =
                (DecompressorOxide::new(), TINFL_FLAG_USING_NON_WRAPPING_OUTPUT_BUF);
            let (status, _, written) = decompress(&mut state, compressed, cluster, 0, flags);
            let has_ended = matches!(status, TINFLStatus::Done | TINFLStatus::HasMoreOutput);
            return (has_ended && written == cluster.len()).then_some(());
        }
        // A cluster may be several frames, of which none reaches past its end.
        while !cluster.is_empty() {
            let mut frame = StreamingDecoder::new(&mut compressed).ok()?;
            while let count @ 1.. = frame.read(cluster).ok()? {
                cluster = &mut cluster[count..];
            }
            (frame.read(&mut [0]).ok()? == 0).then_some(())?;
        }
        Some(())
    }
}
