//! Compiles the kernels for each instruction set, and chooses among them.

use std::arch::x86_64::{__m128i, __m256i, __m512i};

use super::sha1::Sha1;
use super::sha256::Sha256;
use super::vector::Vector;
use super::{aes, cbc_lanes, gcm, sha_lanes, xts};
use crate::Feature::{AesNi, Avx2, Avx512, ShaNi, Sse41, Vaes, Vpclmulqdq};
use crate::aes::{Block, CbcRegisters, HashPowers, RoundKeys, Sectors};
use crate::in_out::Span;
use crate::kernels::{AesKernels, FieldKernels, HashKernel, HashKernels, LaneSet};
use crate::sha::{InnerRegisters, OuterRegisters};
use crate::{Cpu, Hash};

/// `$kernel`, compiled with `$features`, under a `$name` that a profile shows.
macro_rules! compile {
    ($features:literal, $name:ident = $kernel:expr, ($($arg:ident: $type:ty),*) $(-> $result:ty)?) => {{
        #[target_feature(enable = $features)]
        unsafe fn $name($($arg: $type),*) $(-> $result)? {
            $kernel($($arg),*)
        }
        $name
    }};
}

macro_rules! aes_kernels {
    ($features:literal, $vector:ty, $lanes:literal by $kernel:expr) => {
        AesKernels {
            expand: EXPAND,
            encrypt_blocks: compile!($features, encrypt_blocks = aes::blocks::<$vector, false>,
                (keys: &RoundKeys, span: Span)),
            decrypt_blocks: compile!($features, decrypt_blocks = aes::blocks::<$vector, true>,
                (keys: &RoundKeys, span: Span)),
            encrypt_cbc: compile!($features, encrypt_cbc = aes::encrypt_cbc,
                (keys: &RoundKeys, iv: &Block, span: &Span)),
            decrypt_cbc: compile!($features, decrypt_cbc = aes::decrypt_cbc::<$vector>,
                (keys: &RoundKeys, iv: &Block, span: &Span)),
            lanes: $lanes,
            copies_keys: <$vector>::BLOCKS > 1,
            encrypt_lanes: compile!($features, encrypt_lanes = $kernel,
                (registers: &mut CbcRegisters, busy: LaneSet) -> LaneSet),
        }
    };
}

macro_rules! field_kernels {
    ($features:literal, $vector:ty, $widest:ty) => {
        FieldKernels {
            encrypt_xts: field_kernels!(xts $features, encrypt_xts = xts::sectors::<$vector, $widest, false>),
            decrypt_xts: field_kernels!(xts $features, decrypt_xts = xts::sectors::<$vector, $widest, true>),
            powers: POWERS,
            seal_gcm: field_kernels!(gcm $features, seal_gcm = gcm::message::<$vector, true>),
            open_gcm: field_kernels!(gcm $features, open_gcm = gcm::message::<$vector, false>),
        }
    };
    (xts $features:literal, $name:ident = $kernel:expr) => {
        compile!($features, $name = $kernel,
            (keys: &RoundKeys, tweak_keys: &RoundKeys, sectors: &Sectors, span: &Span))
    };
    (gcm $features:literal, $name:ident = $kernel:expr) => {
        compile!($features, $name = $kernel,
            (keys: &RoundKeys, powers: &HashPowers, nonce: &[u8; 12], aad: &[u8], span: &Span) -> Block)
    };
}

/// The kernels for SHA-1 and for SHA-256.
macro_rules! hash_kernels {
    ($features:literal, in pairs) => {
        [
            hash_kernels!($features, 8,
                sha_lanes::inner_pairs::<Sha1>, sha_lanes::outer_pairs::<Sha1>),
            hash_kernels!($features, 8,
                sha_lanes::inner_pairs::<Sha256>, sha_lanes::outer_pairs::<Sha256>),
        ]
    };
    ($features:literal, $vector:ty) => {
        [
            hash_kernels!($features, <$vector>::WORDS,
                sha_lanes::inner_across::<$vector, Sha1>, sha_lanes::outer_across::<$vector, Sha1>),
            hash_kernels!($features, <$vector>::WORDS,
                sha_lanes::inner_across::<$vector, Sha256>, sha_lanes::outer_across::<$vector, Sha256>),
        ]
    };
    ($features:literal, $lanes:expr, $inner:expr, $outer:expr) => {
        HashKernel {
            lanes: $lanes,
            inner: compile!($features, inner = $inner,
                (registers: &mut InnerRegisters, busy: LaneSet) -> LaneSet),
            outer: compile!($features, outer = $outer,
                (registers: &mut OuterRegisters, count: usize)),
        }
    };
}

const EXPAND: unsafe fn(&[u8], &mut RoundKeys) =
    compile!("aes", expand = aes::expand, (key: &[u8], keys: &mut RoundKeys));
const POWERS: unsafe fn(&Block, &mut HashPowers) =
    compile!("pclmulqdq", powers = gcm::powers, (key: &Block, table: &mut HashPowers));

static AES_SSE: AesKernels =
    aes_kernels!("sse4.1,aes", __m128i, 8 by cbc_lanes::encrypt::<__m128i, 8, 6>);
static AES_AVX: AesKernels =
    aes_kernels!("avx2,aes", __m128i, 8 by cbc_lanes::encrypt::<__m128i, 8, 6>);
static AES_256: AesKernels =
    aes_kernels!("avx2,aes,vaes", __m256i, 16 by cbc_lanes::encrypt::<__m256i, 8, 6>);
static AES_512: AesKernels =
    aes_kernels!("avx512bw,avx512vl,aes,vaes", __m512i, 16 by cbc_lanes::encrypt::<__m512i, 4, 24>);

static FIELD_SSE: FieldKernels = field_kernels!("sse4.1,aes,pclmulqdq", __m128i, __m128i);
static FIELD_AVX: FieldKernels = field_kernels!("avx2,aes,pclmulqdq", __m128i, __m256i);
static FIELD_256: FieldKernels = field_kernels!("avx2,aes,vaes,vpclmulqdq", __m256i, __m256i);
static FIELD_512: FieldKernels =
    field_kernels!("avx512bw,avx512vl,aes,vaes,vpclmulqdq", __m512i, __m512i);

static HASH_SSE: [HashKernel; 2] = hash_kernels!("sse4.1", __m128i);
static HASH_256: [HashKernel; 2] = hash_kernels!("avx2", __m256i);
static HASH_512: [HashKernel; 2] = hash_kernels!("avx512bw,avx512vl", __m512i);
// The SHA instructions have only the old encoding, and mixing that with 256-bit vectors costs
// hundreds of cycles a switch. With AVX, these use only its 128-bit forms, which save copies.
static PAIRS_SSE: [HashKernel; 2] = hash_kernels!("sse4.1,sha", in pairs);
static PAIRS_AVX: [HashKernel; 2] = hash_kernels!("avx,sha", in pairs);

pub(crate) fn aes(cpu: Cpu) -> Option<&'static AesKernels> {
    cpu.has(AesNi).then(|| match (cpu.has(Vaes), cpu.has(Avx512), cpu.has(Avx2)) {
        (true, true, _) => &AES_512,
        (true, false, _) => &AES_256,
        (false, _, true) => &AES_AVX,
        (false, _, false) => &AES_SSE,
    })
}

pub(crate) fn field(cpu: Cpu) -> Option<&'static FieldKernels> {
    let wide = cpu.has(Vaes) && cpu.has(Vpclmulqdq);
    cpu.has(AesNi).then(|| match (wide, cpu.has(Avx512), cpu.has(Avx2)) {
        (true, true, _) => &FIELD_512,
        (true, false, _) => &FIELD_256,
        (false, _, true) => &FIELD_AVX,
        (false, _, false) => &FIELD_SSE,
    })
}

pub(crate) fn hash(cpu: Cpu, hash: Hash) -> Option<HashKernels> {
    // With each width, the most jobs for which SHA-NI is faster, by hash function.
    let (across, most) = match () {
        () if cpu.has(Avx512) => (&HASH_512, [6, 12]),
        () if cpu.has(Avx2) => (&HASH_256, [6, usize::MAX]),
        () if cpu.has(Sse41) => (&HASH_SSE, [usize::MAX; 2]),
        () => return None,
    };
    let (index, pairs) = (hash as usize, if cpu.has(Avx2) { &PAIRS_AVX } else { &PAIRS_SSE });
    let (wide, pairs, most) = (across[index], pairs[index], most[index]);
    Some(match cpu.has(ShaNi) {
        false => HashKernels { wide, narrow: None },
        true if most >= wide.lanes => HashKernels { wide: pairs, narrow: None },
        true => HashKernels { wide, narrow: Some((pairs, most)) },
    })
}
