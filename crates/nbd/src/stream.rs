//! A socket that never blocks, with or without TLS.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use guest_mem::Scatter;
use rustix::net::{RecvFlags, SendFlags, recv, send, sockopt};
use rustls::Connection;

/// A silent peer is probed after this long, and given up after three times as long again.
const KEEPALIVE: Duration = Duration::from_secs(10);

/// Asked for, and cut to the host's `wmem_max`. The default holds fewer than 50 writes of 4 KiB.
const UNIX_SEND_BUFFER: usize = 4 << 20;

struct Socket(OwnedFd);

impl Read for Socket {
    #[inline]
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        match recv(&self.0, bytes, RecvFlags::DONTWAIT)? {
            (0, _) => Err(ErrorKind::UnexpectedEof.into()),
            (count, _) => Ok(count),
        }
    }
}

impl Write for Socket {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(send(&self.0, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A count of 0 means that the socket would block, and its end is an error.
pub(crate) struct Stream {
    socket: Socket,
    tls: Option<Box<Connection>>,
}

#[inline]
fn or_zero(count: io::Result<usize>) -> io::Result<usize> {
    count.or_else(|error| if error.kind() == ErrorKind::WouldBlock { Ok(0) } else { Err(error) })
}

impl Stream {
    pub(crate) fn unix(socket: UnixStream) -> io::Result<Self> {
        sockopt::set_socket_send_buffer_size(&socket, UNIX_SEND_BUFFER)?;
        Ok(Self { socket: Socket(socket.into()), tls: None })
    }

    pub(crate) fn tcp(socket: TcpStream) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&socket, true)?;
        sockopt::set_tcp_keepidle(&socket, KEEPALIVE)?;
        sockopt::set_tcp_keepintvl(&socket, KEEPALIVE)?;
        sockopt::set_tcp_keepcnt(&socket, 3)?;
        Ok(Self { socket: Socket(socket.into()), tls: None })
    }

    /// A socket that another process has set up.
    pub(crate) fn inherited(socket: OwnedFd) -> Self {
        Self { socket: Socket(socket), tls: None }
    }

    /// Reading and flushing then do the handshake.
    pub(crate) fn start_tls(&mut self, session: Connection) {
        self.tls = Some(Box::new(session));
    }

    pub(crate) fn is_tls(&self) -> bool {
        self.tls.is_some()
    }

    /// Fills `bytes`, which is not empty, or else leaves nothing unread.
    #[inline]
    pub(crate) fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.read_bounded(bytes, &mut { usize::MAX })
    }

    /// Reads as [`read`](Self::read) does, but under TLS it stops once it has used up `budget`, which
    /// counts reads of the socket. A peer that sends tiny records can then not keep the caller here.
    #[inline]
    pub(crate) fn read_bounded(
        &mut self,
        bytes: &mut [u8],
        budget: &mut usize,
    ) -> io::Result<usize> {
        let Some(tls) = &mut self.tls else { return or_zero(self.socket.read(bytes)) };
        let mut filled = 0;
        while filled < bytes.len() {
            let step = match tls.reader().read(&mut bytes[filled..]) {
                Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
                Ok(count) => Ok(count),
                Err(error) if error.kind() == ErrorKind::WouldBlock && *budget > 0 => {
                    *budget -= 1;
                    tls.read_tls(&mut self.socket).map(|_| 0)
                }
                Err(error) => Err(error),
            };
            match step {
                Ok(count) => filled += count,
                // The next read meets the end again.
                Err(error) if filled > 0 || error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
            if let Err(error) = tls.process_new_packets() {
                // The alert tells the peer why.
                let _ = tls.write_tls(&mut self.socket);
                return Err(io::Error::new(ErrorKind::InvalidData, error));
            }
        }
        Ok(filled)
    }

    /// Takes all of `bytes`, or else as many as there is room for. A [`flush`](Self::flush) follows.
    #[inline]
    pub(crate) fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.tls.is_none() {
            return or_zero(self.socket.write(bytes));
        }
        let mut taken = 0;
        while taken < bytes.len() && self.flush()? {
            match self.tls.as_mut().map_or(Ok(0), |tls| tls.writer().write(&bytes[taken..]))? {
                0 => break,
                count => taken += count,
            }
        }
        Ok(taken)
    }

    /// Takes some of `header` and then of `part` of `data`. The stream must not be under TLS.
    #[inline]
    pub(crate) fn write_plain(
        &mut self,
        header: &[u8],
        data: &Scatter,
        part: Range<usize>,
    ) -> io::Result<usize> {
        assert!(self.tls.is_none(), "plain text would leave a TLS session");
        or_zero(data.send(self.as_fd(), header, part))
    }

    /// Returns whether the socket has all that was taken.
    #[inline]
    pub(crate) fn flush(&mut self) -> io::Result<bool> {
        while let Some(tls) = self.tls.as_mut().filter(|tls| tls.wants_write()) {
            if or_zero(tls.write_tls(&mut self.socket))? == 0 {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.0.as_fd()
    }
}
