//! Reads what volumes hold with one executor and one buffer, since that is most of the work.

use std::task::Waker;

use bdev::{Bdev, Op, Opening, Request};
use executor::{Executor, PollMode};
use guest_mem::Scatter;
use lvol::Volume;

use super::model::Stamp;
use super::workload::stamps_of;
use super::{SECTORS, START};

pub(super) struct Viewer {
    executor: Executor,
    idle: Vec<Request>,
    buffer: Scatter,
    bytes: Vec<u8>,
}

impl Viewer {
    pub(super) fn new() -> Self {
        let bytes = vec![0; 512 * SECTORS];
        let (idle, buffer) = (vec![Request::new()], Scatter::allocate(bytes.len()).unwrap());
        Self {
            executor: Executor::without_io_uring(PollMode::Adaptive).unwrap(),
            idle,
            buffer,
            bytes,
        }
    }

    pub(super) fn stamps(&mut self, volume: &Volume) -> Vec<Stamp> {
        let opening = Opening::new(self.executor.local(), Waker::noop(), 4);
        let (mut channel, mut request) = (volume.open(&opening).unwrap(), self.idle.remove(0));
        // So that a sector which the read leaves out has a stamp that no write has.
        self.bytes.fill(0xff);
        self.buffer.write(0, &self.bytes).unwrap();
        let len = usize::try_from(volume.info().size() - START).unwrap();
        request.data_mut().assign(&self.buffer, 0..len).unwrap();
        request.prepare(Op::Read, START);
        channel.submit(request);
        while self.idle.is_empty() {
            channel.poll(&mut self.idle);
        }
        self.idle[0].result().unwrap();
        self.buffer.read_into(0, &mut self.bytes).unwrap();
        stamps_of(&self.bytes[..len])
    }
}
