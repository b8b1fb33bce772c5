//! A channel's user that polls only when the contract says so, which shows a lost wake-up.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use bdev::{Bdev, Channel, IoError, Op, Opening, Request};
use executor::{Executor, Handle, PollMode};
use guest_mem::Scatter;

const TIMEOUT: Duration = Duration::from_secs(120);

struct WakeFlag {
    is_set: AtomicBool,
    executor: Handle,
}

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.is_set.store(true, Ordering::SeqCst);
        self.executor.send(|_| {});
    }
}

/// Drives one channel of a device, on an executor of its own. It panics if a request takes two minutes.
pub struct User {
    channel: Box<dyn Channel>,
    executor: Executor,
    wake: Arc<WakeFlag>,
}

impl User {
    /// The most requests that may be in flight.
    pub const DEPTH: usize = 48;

    /// Opens a channel, on an executor that uses io_uring or does without.
    pub fn new(device: &dyn Bdev, io_uring: bool) -> Self {
        let make = if io_uring { Executor::new } else { Executor::without_io_uring };
        let executor = make(PollMode::Adaptive).unwrap();
        let wake = Arc::new(WakeFlag { is_set: false.into(), executor: executor.local().handle() });
        let waker = Waker::from(wake.clone());
        let channel = device.open(&Opening::new(executor.local(), &waker, Self::DEPTH)).unwrap();
        Self { channel, executor, wake }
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
        self.wake.is_set.store(true, Ordering::SeqCst);
    }

    /// Tells the channel that it is being drained.
    pub fn hurry(&mut self) {
        self.channel.hurry();
        self.wake.is_set.store(true, Ordering::SeqCst);
    }

    /// Polls the channel if it was woken or given a request, and returns the finished requests.
    pub fn poll(&mut self) -> Vec<Request> {
        let mut done = Vec::new();
        self.executor.turn();
        if self.wake.is_set.swap(false, Ordering::SeqCst) {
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
            assert!(start.elapsed() < TIMEOUT, "a request, or its wake-up, was lost");
            self.executor.wait(Some(TIMEOUT));
        }
    }

    /// Runs one request on an idle channel, and returns what is in its buffer afterwards.
    pub fn run(&mut self, op: Op, offset: u64, data: &[u8]) -> Result<Vec<u8>, IoError> {
        self.submit(Self::request(op, offset, data));
        let [request] = <[_; 1]>::try_from(self.reap()).unwrap();
        assert_eq!((request.op(), request.offset()), (op, offset));
        request.result().map(|()| bytes_of(request.data()))
    }

    /// Reads `len` bytes, into a buffer that held other bytes than zeros.
    pub fn read(&mut self, offset: u64, len: usize) -> Result<Vec<u8>, IoError> {
        self.run(Op::Read, offset, &vec![0xa5; len])
    }

    /// Writes `data`, and waits for the result.
    pub fn write(&mut self, offset: u64, data: &[u8]) -> Result<(), IoError> {
        self.run(Op::Write, offset, data).map(drop)
    }
}

pub(crate) fn bytes_of(list: &Scatter) -> Vec<u8> {
    let mut bytes = vec![0; list.len()];
    list.read_into(0, &mut bytes).unwrap();
    bytes
}
