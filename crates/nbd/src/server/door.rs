//! Letting clients in, and seeing each from its greeting to its end.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::Poll;
use std::time::Duration;

use bdev::Opening;
use executor::{Local, Watch};
use futures_lite::future::{or, yield_now};
use rustix::thread::{sched_getaffinity, sched_setaffinity};

use super::haggle::{Line, haggle};
use super::session::Session;
use super::slots::DEPTH;
use super::{Shared, broken};
use crate::stream::Stream;

/// How many clients may be haggling, and for how long each.
const MAX_HAGGLERS: usize = 32;
const HAGGLING: Duration = Duration::from_secs(10);

/// The pause when there is no room for a client, or no descriptor.
const PAUSE: Duration = Duration::from_millis(20);

/// About a tenth of a core that a guest wants all of.
const NICENESS: i32 = 10;

pub(super) enum Listener {
    Unix(UnixListener),
    Tcp(TcpListener),
}

impl Listener {
    /// A client, and what to call it.
    fn accept(&self) -> io::Result<(Stream, String)> {
        match self {
            Self::Unix(listener) => Ok((Stream::unix(listener.accept()?.0)?, "a client".into())),
            Self::Tcp(listener) => {
                let (socket, address) = listener.accept()?;
                Ok((Stream::tcp(socket)?, format!("the client at {address}")))
            }
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Unix(listener) => listener.as_fd(),
            Self::Tcp(listener) => listener.as_fd(),
        }
    }
}

/// Has this thread keep out of the way of work on `cpus`, as far as the host lets it.
pub(super) fn give_way(cpus: &[usize]) {
    let Ok(mut others) = sched_getaffinity(None) else { return };
    cpus.iter()
        .filter(|&&cpu| cpu < rustix::thread::CpuSet::MAX_CPU)
        .for_each(|&it| others.unset(it));
    if sched_setaffinity(None, &others).is_err() {
        let _ = rustix::process::nice(NICENESS);
    }
}

pub(super) fn open(local: &Local, listener: Listener, shared: Arc<Shared>) -> io::Result<()> {
    let (listener, local) = (Watch::socket(local, listener)?, local.clone());
    local.clone().spawn(async move {
        loop {
            // Each accepted client is counted on its first turn.
            yield_now().await;
            if shared.hagglers.load(Relaxed) >= MAX_HAGGLERS {
                local.sleep(PAUSE).await;
                continue;
            }
            match listener.retry(Listener::accept).await {
                Ok(client) => local.spawn(attend(local.clone(), shared.clone(), client)),
                Err(error) => {
                    shared.complain(format!("cannot accept a client: {error}"));
                    local.sleep(PAUSE).await;
                }
            }
        }
    });
    Ok(())
}

/// Counts one for as long as it lives.
pub(super) struct Seat<'a>(&'a AtomicUsize);

impl<'a> Seat<'a> {
    pub(super) fn take(count: &'a AtomicUsize) -> Self {
        count.fetch_add(1, Relaxed);
        Self(count)
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

async fn attend(local: Local, shared: Arc<Shared>, (stream, who): (Stream, String)) {
    use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    if let Err(error) = serve(&local, &shared, stream).await
        && !matches!(error.kind(), UnexpectedEof | BrokenPipe | ConnectionReset)
    {
        shared.complain(format!("dropped {who}: {error}"));
    }
}

async fn serve(local: &Local, shared: &Shared, stream: Stream) -> io::Result<()> {
    let seat = Seat::take(&shared.hagglers);
    let watch = Watch::socket(local, stream.as_fd().try_clone_to_owned()?)?;
    let mut line = Line { stream, watch };
    let late = async {
        local.sleep(HAGGLING).await;
        Err(broken("it chose no export within 10 s"))
    };
    let Some(deal) = or(late, haggle(shared, &mut line)).await? else { return Ok(()) };
    drop(seat);

    let _seat = Seat::take(&shared.connections);
    let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    let opening = Opening::new(local, &waker, DEPTH);
    let mut session = Session::open(shared, line.stream, deal, &opening)?;
    line.watch.retry(|_| session.turn()).await
}
