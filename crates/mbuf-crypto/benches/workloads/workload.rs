//! The jobs that are timed. `xtask/bench/src/crypto/peers.c` makes the same ones,
//! and checksums of the results prove it.

/// Jobs in a pass: too many for a branch predictor to learn.
pub(crate) const JOBS: usize = 8192;
pub(crate) const KEYS: usize = 16;
/// Jobs take turns at so many inputs, which stay in the L2 cache.
pub(crate) const INPUTS: usize = 32;
/// From one buffer to the next: an odd number of cache lines.
pub(crate) const STRIDE: usize = 8192 + 192;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Algorithm {
    HmacSha1,
    HmacSha256,
    /// AES-128.
    Cbc,
    /// AES-CBC, then HMAC-SHA1-96 of the ciphertext.
    CbcHmac,
    /// AES-128, with 8 bytes of associated data.
    Gcm,
    /// AES-256, one sector a call.
    Xts,
}

impl Algorithm {
    pub(crate) const NAMED: [(&str, Self); 6] = [
        ("hmac-sha1", Self::HmacSha1),
        ("hmac-sha256", Self::HmacSha256),
        ("cbc", Self::Cbc),
        ("cbc-hmac", Self::CbcHmac),
        ("gcm", Self::Gcm),
        ("xts", Self::Xts),
    ];

    pub(crate) fn encrypts(self) -> bool {
        !matches!(self, Self::HmacSha1 | Self::HmacSha256)
    }

    pub(crate) fn tag_len(self) -> usize {
        match self {
            Self::HmacSha1 | Self::CbcHmac => 12,
            Self::HmacSha256 | Self::Gcm => 16,
            Self::Cbc | Self::Xts => 0,
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Spec {
    pub(crate) len: usize,
    /// Random, since keys taken in turn would meet the same lane every time.
    pub(crate) key: usize,
}

/// xorshift32.
pub(crate) struct Random(pub(crate) u32);

impl Random {
    pub(crate) fn between(&mut self, least: usize, most: usize) -> usize {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 17;
        self.0 ^= self.0 << 5;
        least + self.0 as usize % (most - least + 1)
    }
}

/// Workloads 0 to 3 are the paper's. Any other number is a fixed length.
pub(crate) fn jobs(algorithm: Algorithm, workload: usize) -> Vec<Spec> {
    let mut random = Random(2010);
    let job = |_| {
        let len = match (workload, random.between(0, 99)) {
            (0, _) if algorithm == Algorithm::Cbc => 48,
            (0, _) | (1, ..66) => 64,
            (1, ..87) => 544,
            (1, _) => 1360,
            (2, ..40) => random.between(48, 100),
            (2, ..60) => random.between(101, 1023),
            (2, _) => random.between(1024, 1450),
            (3, _) => 2048,
            (len, _) => len,
        };
        let unit = if matches!(algorithm, Algorithm::Cbc | Algorithm::CbcHmac) { 16 } else { 1 };
        Spec { len: len.next_multiple_of(unit), key: random.between(0, KEYS - 1) }
    };
    (0..JOBS).map(job).collect()
}

/// FNV-1a. Those of a pass's jobs are added, so their order does not matter.
pub(crate) fn checksum(output: &[u8], tag: &[u8]) -> u64 {
    let step = |hash: u64, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    output.iter().chain(tag).fold(0xcbf2_9ce4_8422_2325, step)
}
