//! As much of HTTP/1.1 as a scrape takes: one request a connection, and one page.
//!
//! The server has a thread of its own, which makes one page at a time, so clients can take neither the
//! control socket's thread nor more than one CPU.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

pub(super) const PATH: &str = "/metrics";

const MAX_HEAD_BYTES: usize = 8192;
const MAX_HEADERS: usize = 64;
/// One more connection closes the oldest, so that idle clients cannot keep a scrape out.
const MAX_CONNECTIONS: usize = 16;
/// The time for a request and its reply together.
const TIMEOUT: Duration = Duration::from_secs(30);
/// The pause after `accept` fails, since trying again at once would find no more descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

type Page = dyn Fn() -> Option<String> + Send + Sync;

/// An HTTP server. Dropping it also ends its thread, but does not wait for that.
pub(super) struct Server {
    address: SocketAddr,
    stop: oneshot::Sender<()>,
    thread: JoinHandle<()>,
}

impl Server {
    pub(super) fn start(
        address: SocketAddr,
        page: impl Fn() -> Option<String> + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let listener = std::net::TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let listener = {
            let _inside = runtime.enter();
            TcpListener::from_std(listener)?
        };
        runtime.spawn(accept(listener, Arc::new(page)));
        let (stop, stopped) = oneshot::channel();
        let serve = move || drop(runtime.block_on(stopped));
        let thread = thread::Builder::new().name("metrics".to_owned()).spawn(serve)?;
        Ok(Self { address, stop, thread })
    }

    pub(super) fn address(&self) -> SocketAddr {
        self.address
    }

    /// Returns once the port is free.
    pub(super) fn stop(self) {
        drop(self.stop);
        drop(self.thread.join());
    }
}

async fn accept(listener: TcpListener, page: Arc<Page>) {
    let mut connections = VecDeque::<tokio::task::JoinHandle<_>>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        connections.retain(|task| !task.is_finished());
        if connections.len() == MAX_CONNECTIONS {
            connections.pop_front().inspect(|oldest| oldest.abort());
        }
        connections.push_back(tokio::spawn(timeout(TIMEOUT, answer(stream, page.clone()))));
    }
}

async fn answer(mut stream: TcpStream, page: Arc<Page>) -> io::Result<()> {
    let (mut head, mut filled) = (vec![0; MAX_HEAD_BYTES], 0);
    let reply = loop {
        match stream.read(&mut head[filled..]).await? {
            0 => return Ok(()),
            count => filled += count,
        }
        if let Some(reply) = reply_to(&head[..filled], &*page) {
            break reply;
        }
    };
    stream.write_all(reply.as_bytes()).await?;
    stream.shutdown().await?;
    // Closing with input unread would reset the connection, and could cut the reply short.
    while stream.read(&mut head).await? > 0 {}
    Ok(())
}

/// The reply, once the request's head is whole.
fn reply_to(head: &[u8], page: &Page) -> Option<String> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let parsed = request.parse(head);
    let path = request.path.and_then(|target| target.split('?').next());
    let (status, body) = match parsed {
        Ok(httparse::Status::Partial) if head.len() < MAX_HEAD_BYTES => return None,
        Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => {
            ("431 Request Header Fields Too Large", "the request is too long\n".to_owned())
        }
        Err(error) => ("400 Bad Request", format!("this is not plain HTTP: {error}\n")),
        Ok(_) if !matches!(request.method, Some("GET" | "HEAD")) => {
            ("405 Method Not Allowed", format!("use GET {PATH}\n"))
        }
        Ok(_) if path != Some(PATH) => ("404 Not Found", format!("the metrics are at {PATH}\n")),
        Ok(_) => match page() {
            Some(text) => ("200 OK", text),
            None => ("503 Service Unavailable", "the daemon is stopping\n".to_owned()),
        },
    };
    Some(format!(
        "HTTP/1.1 {status}\r\nContent-Type: {}; charset=utf-8\r\nContent-Length: {}\r\n\
         Allow: GET, HEAD\r\nConnection: close\r\n\r\n{}",
        prometheus::TEXT_FORMAT,
        body.len(),
        if request.method == Some("HEAD") { "" } else { &body }
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reply(head: &str) -> Option<String> {
        reply_to(head.as_bytes(), &|| Some("page\n".to_owned()))
    }

    #[test]
    fn only_a_whole_get_of_the_path_has_the_page() {
        assert!(reply("GET /metrics?a=b HTTP/1.1\r\n\r\n").unwrap().ends_with("\r\n\r\npage\n"));
        assert!(reply("HEAD /metrics HTTP/1.0\r\n\r\n").unwrap().ends_with("\r\n\r\n"));
        assert_eq!(reply("GET /metrics HTTP/1.1\r\nHost"), None);
        let endless = format!("GET /{}", "a".repeat(MAX_HEAD_BYTES));
        for (head, status) in [
            ("GET / HTTP/1.1\r\n\r\n", "404"),
            ("POST /metrics HTTP/1.1\r\n\r\n", "405"),
            ("\x16\x03\x01", "400"),
            (&endless, "431"),
        ] {
            assert_eq!(&reply(head).unwrap()[9..12], status);
        }
    }
}
