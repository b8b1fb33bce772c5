//! The memory of one `image_write` or `image_read`, and the pieces that name its parts.

use std::io;
use std::os::fd::BorrowedFd;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bdev::{IoError, Op, Request};
use control_api::Problem;
use control_api::methods::image::{MAX_INLINE, MAX_PIECES, MAX_SHARED, Piece};
use engine::topology::size::Size;
use guest_mem::{Mapping, Scatter};

use super::runs::Run;

/// The smallest shared buffer holds a block of any disk.
const MIN_SHARED: usize = 4096;

/// A shared buffer is treated as guest memory is: the client may change it at any moment, and can
/// so spoil only its own data. It is mapped for the one call, so a client that dies leaves nothing.
pub(super) struct Buffer {
    memory: Scatter,
    is_shared: bool,
}

fn map(memfd: BorrowedFd<'_>) -> io::Result<Mapping> {
    let len = usize::try_from(rustix::fs::fstat(memfd)?.st_size).unwrap_or(0);
    if !(MIN_SHARED..=MAX_SHARED).contains(&len) {
        return Err(io::Error::other(format!("it has {len} bytes")));
    }
    Mapping::memfd_huge(memfd, len)
}

impl Buffer {
    /// The buffer that came with the call, or else one of our own for the bytes in the messages.
    pub(super) fn new(shared: Option<BorrowedFd<'_>>) -> Result<Self, Problem> {
        let memory = match shared {
            Some(memfd) => map(memfd).and_then(Scatter::of_mapping).map_err(|error| {
                let [least, most] = [MIN_SHARED, MAX_SHARED].map(|it| Size(it as u64));
                Problem::new(
                    format_args!("the shared buffer cannot be used: {error}"),
                    format_args!("pass a writable memfd of {least} to {most}, with F_SEAL_SHRINK"),
                )
            }),
            None => Scatter::allocate(MAX_INLINE).map_err(|error| {
                Problem::new(format_args!("no buffer can be had: {error}"), "try again")
            }),
        };
        Ok(Self { memory: memory?, is_shared: shared.is_some() })
    }

    pub(super) fn len(&self) -> usize {
        self.memory.len()
    }

    /// Checks the pieces of a write, and returns where their bytes now are in the buffer.
    pub(super) fn unpack(&self, pieces: &[Piece]) -> Result<Vec<Run>, Problem> {
        let too_much = || {
            let remedy = format!("give at most {} in {MAX_PIECES} pieces", Size(self.len() as u64));
            Problem::new("that is too much for one call", remedy)
        };
        if pieces.len() > MAX_PIECES {
            return Err(too_much());
        }
        let mut used = 0;
        let unpack = |Piece { offset, data, shared }: &Piece| {
            let fault = |cause: &str, remedy: &str| {
                Problem::new(format_args!("the piece for byte {offset} {cause}"), remedy)
            };
            let place = match (data, shared, self.is_shared) {
                (Some(data), None, false) => {
                    let bytes = BASE64_STANDARD.decode(data);
                    let bytes =
                        bytes.map_err(|it| fault(&format!("has bad data: {it}"), "give base64"))?;
                    self.memory.write(used, &bytes).map_err(|_| too_much())?;
                    used..used + bytes.len()
                }
                (None, Some(place), true)
                    if place.start <= place.end && place.end <= self.len() =>
                {
                    place.clone()
                }
                (None, Some(_), true) => {
                    return Err(fault(
                        "is not within the shared buffer",
                        "check `start` and `end`",
                    ));
                }
                (None, Some(_), false) => {
                    let remedy =
                        "pass one with the call, and see that the daemon has descriptors left";
                    return Err(fault("is in a shared buffer, but none has come", remedy));
                }
                _ => {
                    let remedy = "give `shared` in a call with a shared buffer, and else `data`";
                    return Err(fault("does not say where its bytes are", remedy));
                }
            };
            used += place.len();
            if used > self.len() { Err(too_much()) } else { Ok(Run { offset: *offset, place }) }
        };
        pieces.iter().map(unpack).collect()
    }

    /// The pieces for runs that have been read. A client can find the zeros in a shared buffer, so
    /// they are left out only of base64.
    pub(super) fn pack(&self, runs: &[Run]) -> Result<Vec<Piece>, IoError> {
        if self.is_shared {
            return Ok(runs.iter().cloned().map(Piece::from).collect());
        }
        let mut bytes = vec![0; runs.last().map_or(0, |run| run.place.end)];
        self.memory.read_into(0, &mut bytes)?;
        let encode = |Run { offset, place }| Piece {
            offset,
            data: Some(BASE64_STANDARD.encode(&bytes[place])),
            shared: None,
        };
        Ok(runs.iter().flat_map(|run| run.without_zeros(&bytes)).map(encode).collect())
    }

    /// The requests that read or write the runs.
    pub(super) fn requests(&self, op: Op, runs: &[Run]) -> Result<Vec<Request>, IoError> {
        let request = |run: &Run| {
            let mut request = Request::new();
            request.data_mut().assign(&self.memory, run.place.clone())?;
            request.prepare(op, run.offset);
            Ok(request)
        };
        runs.iter().map(request).collect()
    }
}

impl From<Run> for Piece {
    /// The piece for a run in a shared buffer.
    fn from(Run { offset, place }: Run) -> Self {
        Self { offset, data: None, shared: Some(place) }
    }
}
