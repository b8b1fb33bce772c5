//! A client that is written out byte by byte.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use rig::WAIT_TIMEOUT;

use crate::Site;

pub(crate) const READ: u16 = 0;
pub(crate) const WRITE: u16 = 1;
pub(crate) const TRIM: u16 = 4;
pub(crate) const BLOCK_STATUS: u16 = 7;
pub(crate) const SIZE: u64 = 64 << 20;

pub(crate) struct Raw(pub(crate) UnixStream);

impl Raw {
    pub(crate) fn greet(site: &Site) -> Self {
        let mut raw = Self(UnixStream::connect(site.path("nbd.sock")).unwrap());
        raw.0.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
        assert!(raw.take(18).starts_with(b"NBDMAGICIHAVEOPT"));
        raw.put(&[&3_u32.to_be_bytes()]);
        raw
    }

    /// By `EXPORT_NAME`, and so with simple replies.
    pub(crate) fn attach(site: &Site) -> Self {
        let mut raw = Self::greet(site);
        raw.option(1, 0, &[]);
        assert!(raw.take(10).starts_with(&SIZE.to_be_bytes()));
        raw
    }

    /// The server may have hung up.
    pub(crate) fn put(&mut self, parts: &[&[u8]]) {
        drop(self.0.write_all(&parts.concat()));
    }

    pub(crate) fn take(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.0.read_exact(&mut bytes).unwrap();
        bytes
    }

    pub(crate) fn word(&mut self) -> u32 {
        u32::from_be_bytes(self.take(4).try_into().unwrap())
    }

    pub(crate) fn option(&mut self, option: u32, len: u32, data: &[u8]) {
        self.put(&[b"IHAVEOPT", &option.to_be_bytes(), &len.to_be_bytes(), data]);
    }

    /// The type of an option's last answer.
    pub(crate) fn verdict(&mut self) -> u32 {
        loop {
            let (_, answer, len) = (self.take(12), self.word(), self.word());
            self.take(len as usize);
            if !(2..=4).contains(&answer) {
                return answer;
            }
        }
    }

    pub(crate) fn request(&mut self, command: u16, flags: u16, offset: u64, len: u32) {
        let head = [0x2560, 0x9513, flags, command].map(u16::to_be_bytes).concat();
        self.put(&[&head, b"a cookie", &offset.to_be_bytes(), &len.to_be_bytes()]);
    }

    pub(crate) fn error(&mut self) -> u32 {
        let (magic, error, cookie) = (self.word(), self.word(), self.take(8));
        assert_eq!((magic, &cookie[..]), (0x6744_6698, &b"a cookie"[..]));
        error
    }

    pub(crate) fn is_dropped(&mut self) -> bool {
        let is_reset = |error: std::io::Error| error.kind() == std::io::ErrorKind::ConnectionReset;
        self.0.read(&mut [0]).map_or_else(is_reset, |count| count == 0)
    }
}
