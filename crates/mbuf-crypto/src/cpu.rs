//! Which instructions the kernels may use.

use std::fmt;
use std::sync::LazyLock;

/// A group of x86-64 instructions that some kernel needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Feature {
    /// SSE up to 4.1, for hashing in four lanes. Every other kernel needs it too.
    Sse41,
    /// AES-NI and PCLMULQDQ.
    AesNi,
    /// The SHA extensions.
    ShaNi,
    /// AVX2, for hashing in eight lanes. The features below need it too.
    Avx2,
    /// AES on wide vectors.
    Vaes,
    /// Carry-less multiplication on wide vectors, for XTS and GCM.
    Vpclmulqdq,
    /// AVX-512 F, BW and VL, for hashing in sixteen lanes and for the widest AES.
    Avx512,
}

impl Feature {
    /// Every feature.
    pub const ALL: &[Self] = &[
        Self::Sse41,
        Self::AesNi,
        Self::ShaNi,
        Self::Avx2,
        Self::Vaes,
        Self::Vpclmulqdq,
        Self::Avx512,
    ];

    const fn bit(self) -> u8 {
        1 << self as u8
    }

    #[cfg(target_arch = "x86_64")]
    fn is_present(self) -> bool {
        use std::arch::is_x86_feature_detected as has;
        match self {
            Self::Sse41 => has!("ssse3") && has!("sse4.1"),
            Self::AesNi => has!("aes") && has!("pclmulqdq"),
            Self::ShaNi => has!("sha"),
            Self::Avx2 => has!("avx2"),
            Self::Vaes => has!("vaes"),
            Self::Vpclmulqdq => has!("vpclmulqdq"),
            Self::Avx512 => has!("avx512f") && has!("avx512bw") && has!("avx512vl"),
        }
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn is_present(self) -> bool {
        false
    }
}

/// Some or all of the features that this processor has. A key made with fewer
/// uses the kernels of an older processor, which is how each one is tested.
///
/// ```
/// use mbuf_crypto::{AesKey, Cpu, Feature};
///
/// let zen2 = Cpu::detect().without(Feature::Avx512).without(Feature::Vaes);
/// let key = AesKey::with_cpu(&[7; 16], zen2)?;
/// # Ok::<(), mbuf_crypto::Error>(())
/// ```
// Features can only be taken away, so a `Cpu` is proof that those it has are there.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Cpu(u8);

impl Cpu {
    /// No kernel of this crate's. RustCrypto, which then does the work, makes its own choice.
    pub const PORTABLE: Self = Self(0);

    /// All the features that this processor has.
    #[inline]
    pub fn detect() -> Self {
        static DETECTED: LazyLock<Cpu> = LazyLock::new(|| {
            let missing = Feature::ALL.iter().filter(|feature| !feature.is_present());
            let all = Cpu(Feature::ALL.iter().map(|feature| feature.bit()).sum());
            missing.fold(all, |cpu, &feature| cpu.without(feature))
        });
        *DETECTED
    }

    /// These features, less `feature` and whatever needs it.
    #[must_use]
    pub fn without(self, feature: Feature) -> Self {
        use Feature::*;
        let dependants = match feature {
            Sse41 => return Self::PORTABLE,
            AesNi => Vaes.bit() | Vpclmulqdq.bit(),
            Avx2 => Vaes.bit() | Vpclmulqdq.bit() | Avx512.bit(),
            ShaNi | Vaes | Vpclmulqdq | Avx512 => 0,
        };
        Self(self.0 & !(feature.bit() | dependants))
    }

    /// Whether kernels may use `feature`.
    #[inline]
    pub fn has(self, feature: Feature) -> bool {
        self.0 & feature.bit() != 0
    }
}

impl fmt::Debug for Cpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(Feature::ALL.iter().filter(|&&feature| self.has(feature))).finish()
    }
}
