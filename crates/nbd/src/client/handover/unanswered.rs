//! Finishing the requests that the last process has left on a connection.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use zerocopy::FromBytes;

use crate::Error;
use crate::client::handshake::not_nbd;
use crate::client::link::PIECE;
use crate::stream::Stream;
use crate::wire::{SimpleReply, magic};

/// The requests on a connection that the server has not answered in full. No one waits for their
/// results: each has been failed, or is to be sent again.
#[derive(Debug, Default, PartialEq)]
pub(in crate::client) struct Unanswered {
    /// For each cookie, the bytes of data in a reply that reports success.
    pub(in crate::client) replies: BTreeMap<u64, usize>,
    /// The end of the requests, which may begin in the middle of one.
    pub(in crate::client) unsent: Vec<u8>,
    /// The start of the replies.
    pub(in crate::client) received: Vec<u8>,
}

impl Unanswered {
    /// Sends the rest of the requests and discards their replies. Fails if the server is silent for
    /// `timeout`.
    pub(in crate::client) fn finish(
        mut self,
        stream: &mut Stream,
        timeout: Duration,
    ) -> Result<(), Error> {
        let (mut deadline, mut buffer) = (Instant::now() + timeout, vec![0; PIECE as usize]);
        while !self.discard_replies()? {
            let sent = match self.unsent.is_empty() {
                true => 0,
                false => stream.write(&self.unsent).map_err(Error::of_link)?,
            };
            self.unsent.drain(..sent);
            let count = stream.read(&mut buffer).map_err(Error::of_link)?;
            self.received.extend_from_slice(&buffer[..count]);
            if sent + count > 0 {
                deadline = Instant::now() + timeout;
                continue;
            }
            let left = deadline.checked_duration_since(Instant::now());
            let left = left.and_then(|left| Timespec::try_from(left).ok());
            let left = left.ok_or_else(|| Error::of_link(ErrorKind::TimedOut.into()))?;
            let mut events = PollFlags::IN;
            events.set(PollFlags::OUT, !self.unsent.is_empty());
            // A signal only ends the wait early.
            let _ = poll(&mut [PollFd::new(stream, events)], Some(&left));
        }
        if self.unsent.is_empty() && self.received.is_empty() { Ok(()) } else { Err(not_nbd()) }
    }

    /// Takes the whole replies out of the received bytes. Returns whether none is due any more.
    fn discard_replies(&mut self) -> Result<bool, Error> {
        while let Ok((reply, data)) = SimpleReply::read_from_prefix(&self.received) {
            let len = self.replies.get(&reply.cookie.get());
            let len = *len.filter(|_| reply.magic == magic::SIMPLE_REPLY).ok_or_else(not_nbd)?;
            let len = if reply.error == 0 { len } else { 0 };
            if data.len() < len {
                break;
            }
            self.replies.remove(&reply.cookie.get());
            self.received.drain(..size_of::<SimpleReply>() + len);
        }
        Ok(self.replies.is_empty())
    }
}
