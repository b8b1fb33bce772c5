//! Kernels stay within their buffers, and lanes leave no key behind.

use std::mem::MaybeUninit;
use std::ptr;

use mbuf_crypto::*;

use crate::{HASHES, cpus, oracle, together};

/// Memory between two ranges that fault when touched.
pub(crate) struct Fenced {
    mapping: *mut u8,
    len: usize,
}

/// A multiple of any page size.
const FENCE: usize = 1 << 16;

impl Fenced {
    pub(crate) fn new(len: usize) -> Self {
        let len = len.next_multiple_of(FENCE);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new mapping, whose middle is then opened.
        unsafe {
            let mapping =
                libc::mmap(ptr::null_mut(), len + 2 * FENCE, libc::PROT_NONE, flags, -1, 0);
            assert_ne!(mapping, libc::MAP_FAILED);
            let open = libc::PROT_READ | libc::PROT_WRITE;
            assert_eq!(libc::mprotect(mapping.add(FENCE), len, open), 0);
            Self { mapping: mapping.cast(), len }
        }
    }

    /// `len` bytes that touch the upper fence or the lower.
    pub(crate) fn edge(&mut self, len: usize, upper: bool) -> &mut [u8] {
        // SAFETY: the open part of our mapping.
        let all = unsafe { std::slice::from_raw_parts_mut(self.mapping.add(FENCE), self.len) };
        if upper { &mut all[self.len - len..] } else { &mut all[..len] }
    }
}

impl Drop for Fenced {
    fn drop(&mut self) {
        // SAFETY: our mapping.
        unsafe { libc::munmap(self.mapping.cast(), self.len + 2 * FENCE) };
    }
}

#[test]
fn no_kernel_touches_a_byte_beyond_its_buffers() {
    let raw: Vec<u8> = (0..32).collect();
    let mut fenced: Vec<_> = (0..18).map(|_| Fenced::new(1)).collect();
    for (cpu, upper) in cpus().into_iter().flat_map(|cpu| [(cpu, false), (cpu, true)]) {
        let aes = AesKey::with_cpu(&raw, cpu).unwrap();
        let (xts, gcm) =
            (XtsKey::with_cpu(&raw, cpu).unwrap(), GcmKey::with_cpu(&raw, cpu).unwrap());
        for len in (0..80).chain((80..=1100).step_by(13)).chain([128, 256, 512, 1024]) {
            let [data, aad] =
                fenced.first_chunk_mut().unwrap().each_mut().map(|f| f.edge(len, upper));
            let (before, mut tag) = (data.to_vec(), [0; 16]);
            gcm.seal(&[0; 12], aad, &mut *data, &mut tag).unwrap();
            gcm.open(&[0; 12], aad, &mut *data, &tag).unwrap();
            if let Ok(sectors) = Sectors::new(len / 16 * 16) {
                let data = if upper { &mut data[len % 16..] } else { &mut data[..len / 16 * 16] };
                xts.encrypt(sectors, &mut *data).unwrap();
                xts.decrypt(sectors, data).unwrap();
            }
            assert_eq!(data, before);
        }
        // The longest take the widest kernel's loop over whole groups.
        for blocks in (0..12).chain([30]) {
            let lens = || (0..).map(|lane| (blocks + lane % 5) * 16);
            let buffers = fenced.iter_mut().zip(lens()).map(|(one, len)| one.edge(len, upper));
            batch(buffers.map(|data| CbcEncrypt::new(&aes, [0; 16], data).unwrap()));
            for (one, len) in fenced.iter_mut().zip(lens()) {
                aes.decrypt_cbc([0; 16], one.edge(len, upper)).unwrap();
                assert!(one.edge(len, upper).iter().all(|&byte| byte == 0));
            }
            for hash in HASHES {
                let mut digests = [[0; 20]; 18];
                let jobs =
                    fenced.iter_mut().zip(&mut digests).zip(0..).map(|((one, digest), lane)| {
                        Digest::with_cpu(hash, one.edge(blocks * 18 + lane, upper), digest, cpu)
                            .unwrap()
                    });
                batch(jobs);
                assert_eq!(digests[17], oracle::digest(hash, &vec![0; blocks * 18 + 17])[..20]);
            }
        }
    }
}

#[test]
fn raw_memory_gives_what_slices_do() {
    let raw: Vec<u8> = (0..32).collect();
    let plain: Vec<u8> = (0..=255).cycle().take(512).collect();
    for cpu in cpus() {
        let (aes, xts) =
            (AesKey::with_cpu(&raw, cpu).unwrap(), XtsKey::with_cpu(&raw, cpu).unwrap());
        let mut outputs = [[0; 512]; 3];
        // SAFETY: whole arrays, which are left alone until the work is done.
        let into = |output: &mut [u8; 512]| unsafe {
            InOut::from_raw(plain.as_ptr(), output.as_mut_ptr(), 512)
        };
        xts.encrypt(Sectors::new(512).unwrap(), into(&mut outputs[0])).unwrap();
        together(
            outputs[1..].iter_mut().map(|one| CbcEncrypt::new(&aes, [1; 16], into(one)).unwrap()),
        );
        let cbc = oracle::cbc(&raw, [1; 16], &plain);
        assert_eq!(outputs.concat(), [oracle::xts(&raw, 0, &plain), cbc.clone(), cbc].concat());
    }
}

#[test]
fn a_dropped_scheduler_holds_no_key() {
    const KEY: [u8; 16] = *b"a secret AES key";
    let key = AesKey::new(&KEY).unwrap();
    let mut buffers = [[0; 32]; 3];
    let mut place = Box::new(MaybeUninit::zeroed());
    let scheduler: &mut OutOfOrder<CbcEncrypt> = place.write(OutOfOrder::new());
    for buffer in &mut buffers {
        let _ = scheduler.submit(CbcEncrypt::new(&key, [0; 16], &mut buffer[..]).unwrap(), ());
    }
    // By way of the kernel, since Rust may not read a value's padding.
    let holds_key = |place: &MaybeUninit<OutOfOrder<CbcEncrypt>>| {
        use std::os::{fd::AsRawFd, unix::net::UnixStream};
        let ((to, mut from), mut bytes) =
            (UnixStream::pair().unwrap(), vec![0; size_of_val(place)]);
        // SAFETY: it reads the value's own bytes.
        let sent = unsafe { libc::write(to.as_raw_fd(), place.as_ptr().cast(), bytes.len()) };
        assert_eq!(sent.cast_unsigned(), bytes.len());
        std::io::Read::read_exact(&mut from, &mut bytes).unwrap();
        bytes.windows(16).any(|window| window == KEY)
    };
    // Narrower kernels use the keys where they are.
    assert_eq!(holds_key(&place), Cpu::detect().has(Feature::Vaes));
    // SAFETY: it was written above, and is dropped once.
    unsafe { place.assume_init_drop() };
    assert!(!holds_key(&place));
}
