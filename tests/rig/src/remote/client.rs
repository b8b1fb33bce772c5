//! A client of an NBD export, with simple replies and one request at a time.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use crate::WAIT_TIMEOUT;

const OPT_EXPORT_NAME: u32 = 1;
const FIXED_NEWSTYLE_AND_NO_ZEROES: u32 = 3;
const REQUEST_MAGIC: u32 = 0x2560_9513;
const REPLY_LEN: usize = 16;

/// A request of an [`NbdClient`].
#[derive(Clone, Copy, Debug)]
pub enum NbdRequest<'a> {
    /// This many bytes.
    Read(u32),
    /// Writes these bytes.
    Write(&'a [u8]),
    /// A flush.
    Flush,
    /// A discard of this many bytes.
    Trim(u32),
    /// This many zeros.
    WriteZeroes(u32),
}

/// A connection to the default export. The server's error numbers become [`io::Error`]s.
#[derive(Debug)]
pub struct NbdClient {
    stream: UnixStream,
    size: u64,
    /// The bytes of data that a successful reply to the last request has.
    expected: usize,
}

impl NbdClient {
    /// Connects to a Unix socket.
    pub fn connect(socket: &Path) -> io::Result<Self> {
        let mut stream = UnixStream::connect(socket)?;
        stream.set_read_timeout(Some(WAIT_TIMEOUT))?;
        stream.read_exact(&mut [0; 18])?;
        let flags = FIXED_NEWSTYLE_AND_NO_ZEROES.to_be_bytes();
        stream.write_all(
            &[&flags[..], b"IHAVEOPT", &OPT_EXPORT_NAME.to_be_bytes(), &[0; 4]].concat(),
        )?;
        let mut size = [0; 8];
        stream.read_exact(&mut size)?;
        stream.read_exact(&mut [0; 2])?;
        Ok(Self { stream, size: u64::from_be_bytes(size), expected: 0 })
    }

    /// The export's size in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Sends a request, and does not wait for its reply.
    pub fn send(&mut self, offset: u64, request: NbdRequest) -> io::Result<()> {
        let (command, len, data): (u32, u32, &[u8]) = match request {
            NbdRequest::Read(len) => (0, len, &[]),
            NbdRequest::Write(data) => (1, data.len().try_into().map_err(io::Error::other)?, data),
            NbdRequest::Flush => (3, 0, &[]),
            NbdRequest::Trim(len) => (4, len, &[]),
            NbdRequest::WriteZeroes(len) => (6, len, &[]),
        };
        self.expected = if command == 0 { len as usize } else { 0 };
        let (magic, command, cookie) = (REQUEST_MAGIC.to_be_bytes(), command.to_be_bytes(), [0; 8]);
        let (offset, len) = (offset.to_be_bytes(), len.to_be_bytes());
        self.stream.write_all(&[&magic[..], &command, &cookie, &offset, &len, data].concat())
    }

    /// The reply to the last request, with a read's data, or `None` if none begins within `wait`.
    pub fn reply_within(&mut self, wait: Duration) -> Option<io::Result<Vec<u8>>> {
        let mut reply = [0; REPLY_LEN];
        let first = self
            .stream
            .set_read_timeout(Some(wait))
            .and_then(|()| self.stream.read_exact(&mut reply[..1]));
        if first.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
            return None;
        }
        Some(first.and_then(|()| {
            self.stream.set_read_timeout(Some(WAIT_TIMEOUT))?;
            self.stream.read_exact(&mut reply[1..])?;
            let errno = i32::from_be_bytes([reply[4], reply[5], reply[6], reply[7]]);
            if errno != 0 {
                return Err(io::Error::from_raw_os_error(errno));
            }
            let mut data = vec![0; self.expected];
            self.stream.read_exact(&mut data).map(|()| data)
        }))
    }

    /// Sends a request and waits for its reply.
    pub fn call(&mut self, offset: u64, request: NbdRequest) -> io::Result<Vec<u8>> {
        self.send(offset, request)?;
        self.reply_within(WAIT_TIMEOUT).unwrap_or_else(|| Err(io::ErrorKind::TimedOut.into()))
    }
}
