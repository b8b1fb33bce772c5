//! Accepts connections, and decides who gives way when there are too many.

use std::io::{self, Write};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tokio::net::{UnixListener, UnixStream};

use crate::connection::{Connection, Seat};
use crate::message::Response;
use crate::{Error, Limits, Params};

/// A failed accept, such as for want of descriptors, fails again at once unless given time.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// The methods that a server offers.
pub trait Handler: Send + Sync + 'static {
    /// Carries out one call.
    ///
    /// The future is polled to its end even if the caller hangs up. It shares a thread with other
    /// connections, so work that blocks belongs in `tokio::task::spawn_blocking`.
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
    listener.set_nonblocking(true)?;
    let listener = UnixListener::from_std(listener)?;
    let handler = Arc::new(handler);
    let mut seats: Vec<Arc<Seat>> = Vec::new();
    let mut tasks = tokio::task::JoinSet::new();
    let mut shutdown = pin!(shutdown);
    let output = loop {
        tokio::select! {
            output = &mut shutdown => break output,
            Some(_) = tasks.join_next() => {}
            stream = accept(&listener) => {
                if make_room(&mut seats, limits.connections) {
                    let seat = Arc::new(Seat::new());
                    seats.push(seat.clone());
                    tasks.spawn(Connection::new(stream, handler.clone(), limits, seat).run());
                    // Lets it read its request, so that a burst of newcomers cannot displace it.
                    tokio::task::yield_now().await;
                } else {
                    turn_away(stream, limits.connections);
                }
            }
        }
    };
    drop(listener);
    seats.iter().for_each(|seat| seat.dismiss());
    while tasks.join_next().await.is_some() {}
    Ok(output)
}

async fn accept(listener: &UnixListener) -> UnixStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return stream,
            Err(_) => tokio::time::sleep(ACCEPT_RETRY).await,
        }
    }
}

/// Frees a seat if all are taken, so that idle and stuck peers cannot lock others out.
fn make_room(seats: &mut Vec<Arc<Seat>>, limit: usize) -> bool {
    seats.retain(|seat| Arc::strong_count(seat) > 1);
    if seats.len() < limit {
        return true;
    }
    let waiting =
        seats.iter().enumerate().filter_map(|(index, seat)| Some((seat.waiting_since()?, index)));
    let Some((_, longest)) = waiting.min() else { return false };
    seats.remove(longest).dismiss();
    true
}

fn turn_away(stream: UnixStream, limit: usize) {
    let message = format!("all {limit} connections have a call in progress; try again later");
    let reply = Response::refusal(Error::new(Error::LIMIT, message)).between("", "\n");
    // A new socket has room for this, and a peer that has gone needs no reason.
    let _ = stream.into_std().and_then(|mut stream| stream.write_all(&reply));
}
