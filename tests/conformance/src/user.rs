//! A channel's user that polls only when the contract says so, which shows a lost wake-up.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use bdev::{Bdev, Channel, IoError, Op, Opening, Request};
use executor::{Executor, Handle, PollMode};
use guest_mem::Scatter;

const PATIENCE: Duration = Duration::from_secs(120);

struct Alarm {
    rung: AtomicBool,
    executor: Handle,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.rung.store(true, Ordering::SeqCst);
        self.executor.send(|_| {});
    }
}

/// One channel on an executor of its own.
pub struct User {
    channel: Box<dyn Channel>,
    executor: Executor,
    alarm: Arc<Alarm>,
}

impl User {
    /// The most requests that may be in flight.
    pub const DEPTH: usize = 48;

    /// Opens a channel, on an executor that uses io_uring or does without.
    pub fn new(device: &dyn Bdev, io_uring: bool) -> Self {
        let make = if io_uring { Executor::new } else { Executor::without_io_uring };
        let executor = make(PollMode::Adaptive).unwrap();
        let alarm = Arc::new(Alarm { rung: false.into(), executor: executor.local().handle() });
        let waker = Waker::from(alarm.clone());
        let channel = device.open(&Opening::new(executor.local(), &waker, Self::DEPTH)).unwrap();
        Self { channel, executor, alarm }
    }

    /// A request whose one, page-aligned buffer holds `data`.
    pub fn request(op: Op, offset: u64, data: &[u8]) -> Request {
        let mut request = Request::new();
        if !data.is_empty() {
            *request.data_mut() = Scatter::allocate(data.len()).unwrap();
            request.data().write(0, data).unwrap();
        }
        request.prepare(op, offset);
        request
    }

    /// Starts a request.
    pub fn submit(&mut self, request: Request) {
        self.channel.submit(request);
        self.alarm.rung.store(true, Ordering::SeqCst);
    }

    /// Tells the channel that it is being drained.
    pub fn hurry(&mut self) {
        self.channel.hurry();
        self.alarm.rung.store(true, Ordering::SeqCst);
    }

    /// The requests that one poll returns, if one is due.
    pub fn poll(&mut self) -> Vec<Request> {
        let mut done = Vec::new();
        self.executor.turn();
        if self.alarm.rung.swap(false, Ordering::SeqCst) {
            self.channel.poll(&mut done);
        }
        done
    }

    /// Waits for at least one request.
    pub fn reap(&mut self) -> Vec<Request> {
        let start = Instant::now();
        loop {
            let done = self.poll();
            if !done.is_empty() {
                return done;
            }
            assert!(start.elapsed() < PATIENCE, "a request, or its wake-up, was lost");
            self.executor.wait(Some(PATIENCE));
        }
    }

    /// Runs one request on an idle channel, and returns what is in its buffer afterwards.
    pub fn run(&mut self, op: Op, offset: u64, data: &[u8]) -> Result<Vec<u8>, IoError> {
        self.submit(Self::request(op, offset, data));
        let [request] = <[_; 1]>::try_from(self.reap()).unwrap();
        assert_eq!((request.op(), request.offset()), (op, offset));
        request.result().map(|()| bytes_of(request.data()))
    }

    /// Reads into a buffer that is not zeros.
    pub fn read(&mut self, offset: u64, len: usize) -> Result<Vec<u8>, IoError> {
        self.run(Op::Read, offset, &vec![0xa5; len])
    }

    /// Writes.
    pub fn write(&mut self, offset: u64, data: &[u8]) -> Result<(), IoError> {
        self.run(Op::Write, offset, data).map(drop)
    }
}

pub(crate) fn bytes_of(list: &Scatter) -> Vec<u8> {
    let mut bytes = vec![0; list.len()];
    list.read_into(0, &mut bytes).unwrap();
    bytes
}
