//! Requests that the calling thread waits for, for code off the fast path.

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use executor::{Alarm, Executor, PollMode};
use guest_mem::Scatter;

use crate::{Bdev, IoError, Op, Opening, Request};

/// How often the condition of [`Blocking::hurry_when`] is checked.
const HURRY_CHECK: Duration = Duration::from_millis(50);

/// Blocking I/O on a device. Never use it on a polling core.
pub struct Blocking {
    device: Arc<dyn Bdev>,
    executor: Executor,
    is_hurried: Arc<dyn Fn() -> bool>,
}

impl Blocking {
    /// Prepares I/O on `device`. Requests wait for as long as the device holds them.
    pub fn new(device: Arc<dyn Bdev>) -> io::Result<Self> {
        let executor = Executor::new(PollMode::Adaptive)?;
        Ok(Self { device, executor, is_hurried: Arc::new(|| false) })
    }

    /// Once `condition` holds, requests are [hurried](crate::Channel::hurry).
    #[must_use]
    pub fn hurry_when(self, condition: impl Fn() -> bool + 'static) -> Self {
        Self { is_hurried: Arc::new(condition), ..self }
    }

    /// Reads whole blocks.
    pub fn read(&mut self, offset: u64, len: usize) -> Result<Vec<u8>, IoError> {
        let mut request = Request::new();
        *request.data_mut() = Scatter::allocate(len)?;
        request.prepare(Op::Read, offset);
        let mut bytes = vec![0; len];
        for request in self.run_all(vec![request])? {
            request.data().read_into(0, &mut bytes)?;
        }
        Ok(bytes)
    }

    /// Writes whole blocks.
    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<(), IoError> {
        let mut request = Request::new();
        *request.data_mut() = Scatter::allocate(bytes.len())?;
        request.data().write(0, bytes)?;
        request.prepare(Op::Write, offset);
        self.run_all(vec![request]).map(drop)
    }

    /// Runs an operation that has no data.
    pub fn run(&mut self, op: Op, offset: u64) -> Result<(), IoError> {
        let mut request = Request::new();
        request.prepare(op, offset);
        self.run_all(vec![request]).map(drop)
    }

    /// Runs the requests side by side. Returns them in any order, or the error of one of them.
    pub fn run_all(&mut self, requests: Vec<Request>) -> Result<Vec<Request>, IoError> {
        let (local, count) = (self.executor.local().clone(), requests.len());
        let (device, is_hurried) = (self.device.clone(), self.is_hurried.clone());
        self.executor.block_on(async move {
            let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
            let mut channel = device.open(&Opening::new(&local, &waker, count))?;
            let (mut alarm, mut done) = (Alarm::new(&local, &waker), Vec::new());
            requests.into_iter().for_each(|request| channel.submit(request));
            poll_fn(|_| {
                match is_hurried() {
                    true => channel.hurry(),
                    false => alarm.set(Instant::now() + HURRY_CHECK),
                }
                channel.poll(&mut done);
                if done.len() < count { Poll::Pending } else { Poll::Ready(()) }
            })
            .await;
            done.iter().try_for_each(Request::result).map(|()| done)
        })
    }
}
