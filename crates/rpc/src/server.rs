//! Accepts connections, and decides who gives way when there are too many.

use std::io::{self, Write};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tokio::net::UnixStream;

use crate::accept::Acceptor;
use crate::connection::{Connection, ConnectionSlot};
use crate::message::Response;
use crate::{Error, Limits, Params};

/// With no descriptor left, a peer that has been idle for this long gives way to a new one.
const IDLE_GRACE: Duration = Duration::from_millis(100);

/// The methods that a server offers.
pub trait Handler: Send + Sync + 'static {
    /// Carries out one call.
    ///
    /// The future is polled to its end even if the caller hangs up. It shares a thread with other
    /// connections, so work that blocks belongs on another thread.
    fn call(
        &self,
        method: &str,
        params: Params,
    ) -> impl Future<Output = Result<Value, Error>> + Send;
}

/// Serves `listener` until `shutdown` completes, and returns that future's output once the calls
/// then in progress have been answered.
///
/// # Errors
///
/// Only if the listener cannot be registered with the runtime.
pub async fn serve<T>(
    listener: std::os::unix::net::UnixListener,
    handler: impl Handler,
    limits: Limits,
    shutdown: impl Future<Output = T>,
) -> io::Result<T> {
    let mut acceptor = Acceptor::new(listener)?;
    let handler = Arc::new(handler);
    let mut slots: Vec<Arc<ConnectionSlot>> = Vec::new();
    let mut tasks = tokio::task::JoinSet::new();
    let mut shutdown = pin!(shutdown);
    let output = loop {
        tokio::select! {
            output = &mut shutdown => break output,
            Some(_) = tasks.join_next() => {}
            stream = acceptor.accept(|| _ = close_longest_idle(&mut slots, IDLE_GRACE)) => {
                if make_room(&mut slots, limits.connections) {
                    let slot = Arc::new(ConnectionSlot::new());
                    slots.push(slot.clone());
                    tasks.spawn(Connection::new(stream, handler.clone(), limits, slot).run());
                    // Lets it read its request, so that a burst of new peers cannot displace it.
                    tokio::task::yield_now().await;
                } else {
                    refuse(stream, limits.connections);
                }
            }
        }
    };
    drop(acceptor);
    slots.iter().for_each(|slot| slot.close());
    while tasks.join_next().await.is_some() {}
    Ok(output)
}

/// Frees a slot if all are taken, so that idle and stuck peers cannot lock others out.
fn make_room(slots: &mut Vec<Arc<ConnectionSlot>>, limit: usize) -> bool {
    slots.retain(|slot| Arc::strong_count(slot) > 1);
    slots.len() < limit || close_longest_idle(slots, Duration::ZERO)
}

/// Closes the connection that has kept the server waiting longest, if for `least` or more.
fn close_longest_idle(slots: &mut Vec<Arc<ConnectionSlot>>, least: Duration) -> bool {
    let open = slots.iter().enumerate().filter(|(_, slot)| Arc::strong_count(slot) > 1);
    let waiting = open.filter_map(|(index, slot)| Some((slot.waiting_since()?, index)));
    let longest = waiting.min().filter(|(since, _)| since.elapsed() >= least);
    longest.map(|(_, index)| slots.remove(index).close()).is_some()
}

fn refuse(stream: UnixStream, limit: usize) {
    let message = format!("all {limit} connections have a call in progress; try again later");
    let reply = Response::refusal(Error::new(Error::LIMIT, message)).between("", "\n");
    // A new socket has room for this, and a peer that has gone needs no reason.
    let _ = stream.into_std().and_then(|mut stream| stream.write_all(&reply));
}
