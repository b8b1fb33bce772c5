//! Connecting and negotiating. This blocks, up to a deadline, so it is never done on a core.

use std::io::{self, ErrorKind};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{
    AddressFamily, Shutdown, SocketAddrUnix, SocketFlags, SocketType, shutdown, socket_with,
};
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, IntoBytes};

use crate::stream::Stream;
use crate::uri::Address;
use crate::wire::{
    BlockSizes, ExportInfo, Greeting, MAX_PAYLOAD, MAX_STRING, OptionHeader, OptionReply, answer,
    handshake, info, length, magic, option,
};
use crate::{ClientTls, Error, Uri};

/// How long a server has to greet a second connection before it counts as taking one at a time.
const SECOND_GREETING_TIMEOUT: Duration = Duration::from_millis(250);

/// The size, flags and limits that a server gives for its export.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct ExportParams {
    pub(super) size: u64,
    pub(super) flags: u16,
    /// The bounds on a read or a write.
    pub(super) least: u32,
    pub(super) most: u32,
}

impl ExportParams {
    #[inline]
    pub(super) fn has(self, flag: u16) -> bool {
        self.flags & flag != 0
    }
}

/// A stream whose reads and writes block until a deadline.
pub(super) struct BlockingStream {
    pub(super) stream: Stream,
    pub(super) deadline: Instant,
}

pub(super) fn not_nbd() -> Error {
    Error::new("the server's answer is not newstyle NBD", "correct the URI")
}

fn time_to(deadline: Instant) -> io::Result<Duration> {
    deadline.checked_duration_since(Instant::now()).ok_or(ErrorKind::TimedOut.into())
}

fn open(address: &Address, deadline: Instant) -> io::Result<Stream> {
    match address {
        Address::Unix(path) => {
            // A blocking socket would wait without limit for room in the server's backlog.
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
            rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?;
            Stream::unix(socket.into())
        }
        Address::Tcp { host, port } => {
            let addresses: Vec<_> = (host.as_str(), *port).to_socket_addrs()?.collect();
            let share = time_to(deadline)? / length(addresses.len().max(1)).get();
            let mut outcome = Err(ErrorKind::HostUnreachable.into());
            for address in addresses {
                outcome = outcome.or_else(|_| TcpStream::connect_timeout(&address, share));
            }
            Stream::tcp(outcome?)
        }
    }
}

/// Gives a connection that is ready for requests. `previous` is a connection to the same server, which
/// is ended only if the server takes no second one.
pub(super) fn connect(
    uri: &Uri,
    tls: Option<&ClientTls>,
    time_limit: Duration,
    previous: Option<&OwnedFd>,
) -> Result<(BlockingStream, ExportParams), Error> {
    let deadline = Instant::now() + time_limit;
    let mut peer =
        BlockingStream { stream: open(&uri.address, deadline).map_err(Error::of_link)?, deadline };
    if let Some(previous) = previous {
        peer.deadline = deadline.min(Instant::now() + SECOND_GREETING_TIMEOUT);
        if !peer.wait(false).unwrap_or(false) {
            let _ = shutdown(previous, Shutdown::Write);
        }
        peer.deadline = deadline;
    }
    let greeting: Greeting = peer.receive()?;
    let flags = greeting.flags.get() & (handshake::FIXED_NEWSTYLE | handshake::NO_ZEROES);
    if greeting.magic != magic::GREETING || greeting.style != magic::OPTION {
        return Err(not_nbd());
    }
    peer.send(U32::new(flags.into()).as_bytes())?;
    if let Some(tls) = tls {
        peer.ask(option::STARTTLS, &[])?;
        if peer.answer(option::STARTTLS)?.0 != answer::ACK {
            return Err(Error::new("the server has no TLS", "set that up, or use nbd://"));
        }
        peer.stream.start_tls(tls.session(uri.tls_hostname())?);
    }
    let is_fixed = flags & handshake::FIXED_NEWSTYLE != 0;
    let params = match if is_fixed { peer.go(&uri.export)? } else { None } {
        Some(params) => params,
        None => peer.export_name(&uri.export, flags)?,
    };
    Ok((peer, params))
}

impl BlockingStream {
    /// Waits for input, or if `to_write`, for room. Returns whether that has come.
    fn wait(&mut self, to_write: bool) -> io::Result<bool> {
        let is_stuck = !self.stream.flush()?;
        let events = if to_write || is_stuck { PollFlags::OUT } else { PollFlags::IN };
        let left = Timespec::try_from(time_to(self.deadline)?).map_err(io::Error::other)?;
        // A signal only ends the wait early.
        Ok(poll(&mut [PollFd::new(&self.stream, events)], Some(&left)).is_ok_and(|ready| ready > 0))
    }

    pub(super) fn send(&mut self, mut bytes: &[u8]) -> Result<(), Error> {
        let mut all = || loop {
            bytes = &bytes[self.stream.write(bytes)?..];
            if self.stream.flush()? && bytes.is_empty() {
                return Ok(());
            }
            self.wait(true)?;
        };
        all().map_err(Error::of_link)
    }

    pub(super) fn fill(&mut self, mut bytes: &mut [u8]) -> Result<(), Error> {
        while !bytes.is_empty() {
            match self.stream.read(bytes).map_err(Error::of_link)? {
                0 => _ = self.wait(false).map_err(Error::of_link)?,
                count => bytes = &mut bytes[count..],
            }
        }
        Ok(())
    }

    pub(super) fn receive<T: FromBytes + IntoBytes>(&mut self) -> Result<T, Error> {
        let mut message = T::new_zeroed();
        self.fill(message.as_mut_bytes()).map(|()| message)
    }

    fn ask(&mut self, option: u32, data: &[u8]) -> Result<(), Error> {
        let (magic, option, len) = (magic::OPTION.into(), option.into(), length(data.len()));
        self.send(&[OptionHeader { magic, option, len }.as_bytes(), data].concat())
    }

    fn answer(&mut self, option: u32) -> Result<(u32, Vec<u8>), Error> {
        // A server that never stops talking would never be waited for.
        time_to(self.deadline).map_err(Error::of_link)?;
        let reply: OptionReply = self.receive()?;
        let len = reply.len.get() as usize;
        if reply.magic != magic::OPTION_REPLY || reply.option != option || len > 2 * MAX_STRING {
            return Err(not_nbd());
        }
        let mut data = vec![0; len];
        self.fill(&mut data).map(|()| (reply.answer.get(), data))
    }

    /// Asks with `NBD_OPT_GO`. Returns `None` if the server is too old for that.
    fn go(&mut self, export: &str) -> Result<Option<ExportParams>, Error> {
        let (len, wanted) = (length(export.len()), [1, info::BLOCK_SIZE].map(U16::new));
        self.ask(option::GO, &[len.as_bytes(), export.as_bytes(), wanted.as_bytes()].concat())?;
        let (mut found, mut sizes) = (None, None);
        loop {
            let (answer, data) = self.answer(option::GO)?;
            let remedy = match answer {
                answer::ACK => return Ok(Some(params(found.ok_or_else(not_nbd)?, sizes))),
                answer::UNSUPPORTED => return Ok(None),
                answer::INFO => {
                    let (kind, rest) = U16::read_from_prefix(&data).map_err(|_| not_nbd())?;
                    match kind.get() {
                        info::EXPORT => found = ExportInfo::read_from_bytes(rest).ok(),
                        info::BLOCK_SIZE => sizes = BlockSizes::read_from_bytes(rest).ok(),
                        _ => {}
                    }
                    continue;
                }
                answer::TLS_REQUIRED => "it demands TLS, so use nbds://",
                answer::UNKNOWN => "correct the name, which `nbdinfo --list` shows",
                _ => "see its log",
            };
            let said: String = String::from_utf8_lossy(&data).chars().take(200).collect();
            let cause = format!("the server refuses the export {export:?}, saying {said:?}");
            return Err(Error::new(cause, remedy));
        }
    }

    fn export_name(&mut self, export: &str, flags: u16) -> Result<ExportParams, Error> {
        self.ask(option::EXPORT_NAME, export.as_bytes())?;
        let found = self.receive()?;
        if flags & handshake::NO_ZEROES == 0 {
            self.fill(&mut [0; handshake::PADDING])?;
        }
        Ok(params(found, None))
    }
}

fn params(export: ExportInfo, sizes: Option<BlockSizes>) -> ExportParams {
    let (least, most) = sizes.map_or((1, MAX_PAYLOAD), |it| (it.least.get(), it.most.get()));
    ExportParams { size: export.size.get(), flags: export.flags.get(), least, most }
}
