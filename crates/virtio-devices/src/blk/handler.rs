//! One queue's requests, from the ring to a channel and back.

use std::sync::Arc;

use bdev::{Channel, IoError, Op, Request};
use virtio_bindings::virtio_config::VIRTIO_F_IN_ORDER;
use virtq::{ChainId, Queue};

use super::decode::{Command, decode, is_flush};
use super::device::Disk;
use super::wire::Status;
use crate::device::Handler;
use crate::disk::{Metered, can_repeat, failure};

pub(super) struct BlkHandler {
    channel: Metered,
    /// Spare requests. The pool grows to the most that were ever in flight at once.
    spare: Vec<Request>,
    done: Vec<Request>,
    disk: Arc<Disk>,
    features: u64,
    has_failed_flush: bool,
}

impl BlkHandler {
    pub(super) fn new(disk: Arc<Disk>, features: u64, channel: Metered, depth: usize) -> Self {
        let [spare, done] = [(); 2].map(|()| Vec::with_capacity(depth));
        Self { channel, spare, done, disk, features, has_failed_flush: false }
    }
}

impl Handler for BlkHandler {
    fn serve(&mut self, queue: &mut Queue, popped: &[ChainId]) -> bool {
        let disk = &*self.disk;
        let writes_through = disk.writes_through(self.features);
        let mut completed = false;
        for &id in popped {
            let mut request = self.spare.pop().unwrap_or_default();
            let (status, data_len) = match decode(queue.chain(id), &mut request) {
                Ok(Command::Io)
                    if disk.read_only && !matches!(request.op(), Op::Read | Op::Flush) =>
                {
                    (Status::IoError, 0)
                }
                Ok(Command::Io) => {
                    request.set_tag(id.index().into());
                    request.set_fua(writes_through);
                    self.channel.submit(request);
                    continue;
                }
                Ok(Command::Identify) => (Status::Ok, identify(queue, id, &disk.serial)),
                Err(status) => (status, 0),
            };
            self.spare.push(request);
            respond(queue, id, status, data_len, &self.channel);
            completed = true;
        }

        self.channel.poll(&mut self.done);
        completed |= !self.done.is_empty();
        for request in self.done.drain(..) {
            #[expect(clippy::cast_possible_truncation, reason = "the tag is a chain's id")]
            let id = ChainId::from_index(request.tag() as u16);
            match request.result() {
                Ok(()) => {
                    let data_len = if request.op() == Op::Read { request.data().len() } else { 0 };
                    respond(queue, id, Status::Ok, data_len, &self.channel);
                }
                Err(_) if can_repeat(&request) && queue.leave(id) => {
                    queue.mark_written(id);
                }
                Err(error) => {
                    // A guest's own mistakes are only counted, and have touched no buffer.
                    if !matches!(
                        error,
                        IoError::OutOfRange | IoError::Unaligned | IoError::ReadOnly
                    ) {
                        queue.mark_written(id);
                        disk.report.error(failure(&request, error));
                        self.has_failed_flush |= request.op() == Op::Flush && !error.is_transient();
                    }
                    respond(queue, id, Status::IoError, 0, &self.channel);
                }
            }
            self.spare.push(request);
        }
        completed
    }

    fn is_open(&mut self) -> bool {
        self.channel.is_open()
    }

    fn begin_drain(&mut self) {
        self.channel.hurry();
    }

    /// With `IN_ORDER`, a flush may have failed behind a request that was left. It would succeed
    /// the second time, and hide the loss.
    fn were_put_back(&mut self, queue: &Queue, chains: &[ChainId]) {
        let is_in_order = self.features >> VIRTIO_F_IN_ORDER & 1 == 1;
        if is_in_order
            && self.has_failed_flush
            && chains.iter().any(|&id| is_flush(queue.chain(id)))
        {
            self.disk.meter.lose_writes();
        }
    }
}

/// Ends a chain with a status in its last byte. One with no such byte is returned untouched.
#[inline(always)]
fn respond(queue: &mut Queue, id: ChainId, status: Status, data_len: usize, meter: &Metered) {
    if status != Status::Ok {
        meter.count_error();
    }
    let has_status = queue.chain(id).writable().set_last(status as u8);
    let written = if has_status { data_len + size_of::<Status>() } else { 0 };
    queue.complete_with_status(id, u32::try_from(written).unwrap_or(u32::MAX));
}

/// Writes as much of the serial number as fits before the status, and returns how much that is.
#[cold]
fn identify(queue: &Queue, id: ChainId, serial: &[u8]) -> usize {
    let writable = queue.chain(id).writable();
    let len = serial.len().min(writable.len().saturating_sub(size_of::<Status>()));
    writable.write(0, &serial[..len]).map_or(0, |()| len)
}
