//! Sending a list's bytes to a socket, with no copy of our own.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};

use crate::Scatter;

/// The most buffers in one call, the header included.
const MAX_BUFFERS: usize = 16;

impl Scatter {
    /// Sends `header` and then `part` of the list to a stream socket, without blocking. Returns how
    /// many bytes of the two the socket has taken, which may be fewer than it has room for.
    #[doc(hidden)]
    pub fn send(
        &self,
        socket: BorrowedFd<'_>,
        header: &[u8],
        part: Range<usize>,
    ) -> io::Result<usize> {
        let first =
            libc::iovec { iov_base: header.as_ptr().cast_mut().cast(), iov_len: header.len() };
        let (mut buffers, mut count) = ([first; MAX_BUFFERS], 1);
        self.for_each_piece(part.start, part.len(), |piece| {
            if let Some(buffer) = buffers.get_mut(count) {
                *buffer = libc::iovec { iov_base: piece.start.cast(), iov_len: piece.len };
                count += 1;
            }
        })
        .map_err(io::Error::other)?;
        // SAFETY: a `msghdr` of zeros is valid. Linux only reads the buffers, which `header` and the
        // list's lease keep mapped.
        let sent = unsafe {
            let mut message: libc::msghdr = std::mem::zeroed();
            (message.msg_iov, message.msg_iovlen) = (buffers.as_mut_ptr(), count as _);
            let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
            libc::sendmsg(socket.as_raw_fd(), &raw const message, flags)
        };
        usize::try_from(sent).map_err(|_| io::Error::last_os_error())
    }
}
