//! Multi-buffer AES-CBC, SHA-1, SHA-256 and HMAC, with AES-XTS and AES-GCM.
//!
//! CBC encryption and hashing are serial: one buffer cannot keep a core busy.
//! Several independent buffers can, each in a *lane* of one kernel. A scheduler
//! keeps the lanes full of [`Job`]s of any length and key, as in Gopal et al.,
//! *Processing Multiple Buffers in Parallel* (Intel, 2010).
//!
//! ```
//! use mbuf_crypto::{AesKey, CbcEncrypt, batch};
//!
//! let key = AesKey::new(&[7; 16])?;
//! let mut packets = [vec![1; 64], vec![2; 1424], vec![3; 16]];
//! let ivs = [[0xa1; 16], [0xb2; 16], [0xc3; 16]];
//!
//! batch(packets.iter_mut().zip(ivs).map(|(packet, iv)| {
//!     CbcEncrypt::new(&key, iv, &mut packet[..]).expect("whole blocks")
//! }));
//!
//! key.decrypt_cbc(ivs[1], &mut packets[1][..])?;
//! assert_eq!(packets[1], [2; 1424]);
//! # Ok::<(), mbuf_crypto::Error>(())
//! ```
//!
//! | Job | Does |
//! |---|---|
//! | [`CbcEncrypt`] | AES-CBC encryption |
//! | [`Digest`] | SHA-1, SHA-256, or the HMAC of either |
//! | [`CbcHmacSeal`], [`CbcHmacOpen`] | Encrypt-then-MAC, as ESP uses it, and its reverse |
//!
//! | To run | Use |
//! |---|---|
//! | All the jobs at hand | [`batch`] |
//! | A stream, each job coming back as soon as it is done | [`OutOfOrder`] |
//! | A stream, the jobs coming back in order | [`InOrder`] |
//! | One job | [`Job::run`], or any of the above: a lone job skips the lanes |
//!
//! What is parallel within one buffer needs no scheduler, and is a method of its
//! key: [`AesKey::decrypt_cbc`], [`AesKey::encrypt_blocks`], [`XtsKey`] and [`GcmKey`].
//! Ciphers work on an [`InOut`]: in place, between two slices, or on raw memory
//! that another party may be changing.
//!
//! A key picks its kernels when it is made, from what the [`Cpu`] offers. Where
//! there is none, the RustCrypto crates do the work. Only making a key allocates.
//! Keys and lanes are zeroised when dropped, and never printed.

// Elsewhere no kernel reads the lanes.
#![cfg_attr(not(target_arch = "x86_64"), allow(dead_code, unused_imports))]

mod aes;
mod cpu;
mod error;
mod esp;
mod in_out;
mod kernels;
mod scheduler;
mod secret;
mod sha;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use self::aes::{AesKey, CbcEncrypt, GcmKey, Sectors, XtsKey};
pub use self::cpu::{Cpu, Feature};
pub use self::error::Error;
pub use self::esp::{CbcHmacOpen, CbcHmacSeal};
pub use self::in_out::InOut;
pub use self::scheduler::{InOrder, Job, OutOfOrder, batch};
pub use self::sha::{Digest, Hash, HmacKey};
