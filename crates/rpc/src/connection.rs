//! One peer's conversation: read a message, answer it, repeat.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::value::RawValue;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};

use crate::frame::Framer;
use crate::message::{Message, Request, Response};
use crate::socket::Socket;
use crate::{Error, Handler, Limits};

/// How long a refused peer may go on sending. Many read nothing until they have sent it all, and
/// would otherwise see a broken pipe in place of the reason.
const LINGER: Duration = Duration::from_secs(1);

/// What the accept loop knows of a connection.
pub(crate) struct ConnectionSlot {
    /// Since when the server has waited for the peer, or `None` during a call.
    waiting_since: Mutex<Option<Instant>>,
    closing: watch::Sender<bool>,
}

impl ConnectionSlot {
    pub(crate) fn new() -> Self {
        Self { waiting_since: Mutex::new(Some(Instant::now())), closing: watch::Sender::new(false) }
    }

    pub(crate) fn waiting_since(&self) -> Option<Instant> {
        *self.waiting_since.lock()
    }

    fn set_waiting_since(&self, since: Option<Instant>) {
        *self.waiting_since.lock() = since;
    }

    /// Ends the connection as soon as it would have to wait for its peer.
    pub(crate) fn close(&self) {
        self.closing.send_replace(true);
    }

    async fn unless_closing<T>(&self, io: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        let mut closing = self.closing.subscribe();
        tokio::select! {
            biased;
            result = io => result,
            _ = closing.wait_for(|&yes| yes) => Err(io::ErrorKind::ConnectionAborted.into()),
        }
    }
}

enum Received {
    Frame(Vec<u8>),
    Refused(Error),
    End,
}

pub(crate) struct Connection<H> {
    stream: BufReader<Socket>,
    /// The descriptor of the message that is being received or answered.
    descriptor: Option<Arc<OwnedFd>>,
    handler: Arc<H>,
    limits: Limits,
    slot: Arc<ConnectionSlot>,
}

impl<H: Handler> Connection<H> {
    pub(crate) fn new(
        stream: UnixStream,
        handler: Arc<H>,
        limits: Limits,
        slot: Arc<ConnectionSlot>,
    ) -> Self {
        let stream = BufReader::new(Socket { stream, descriptor: None });
        Self { stream, descriptor: None, handler, limits, slot }
    }

    pub(crate) async fn run(mut self) -> io::Result<()> {
        while !*self.slot.closing.borrow() {
            match self.receive().await? {
                Received::Frame(frame) => self.answer(&frame).await?,
                Received::Refused(error) => return self.refuse(error).await,
                Received::End => break,
            }
        }
        Ok(())
    }

    async fn receive(&mut self) -> io::Result<Received> {
        let mut framer = Framer::new(self.limits);
        let mut deadline = None;
        self.descriptor = None;
        loop {
            let fill = self.slot.unless_closing(self.stream.fill_buf());
            let filled = match deadline {
                None => Ok(fill.await),
                Some(deadline) => timeout_at(deadline, fill).await,
            };
            let Ok(filled) = filled else {
                let message = format!("the request is unfinished after {:?}", self.limits.stall);
                return Ok(Received::Refused(Error::new(Error::LIMIT, message)));
            };
            let mut input = filled?;
            let available = input.len();
            if available == 0 {
                let rest = framer.take();
                return Ok(if rest.is_empty() { Received::End } else { Received::Frame(rest) });
            }
            let fed = framer.feed(&mut input);
            let used = available - input.len();
            // Linux ends a read with the bytes that carry a descriptor, so it is the last message's.
            if input.trim_ascii().is_empty()
                && let Some(descriptor) = self.stream.get_mut().descriptor.take()
            {
                self.descriptor = Some(Arc::new(descriptor));
            }
            self.stream.consume(used);
            match fed {
                Ok(Some(frame)) => return Ok(Received::Frame(frame)),
                Ok(None) => {}
                Err(error) => return Ok(Received::Refused(error.into())),
            }
            if deadline.is_none() && framer.is_mid_message() {
                deadline = Instant::now().checked_add(self.limits.stall);
            }
        }
    }

    async fn answer(&mut self, frame: &[u8]) -> io::Result<()> {
        match Message::parse(frame, self.limits.batch) {
            Err(error) => self.send(&Response::refusal(error).between("", "\n")).await,
            Ok(Message::Single(request)) => match self.call(request).await {
                Some(response) => self.send(&response.between("", "\n")).await,
                None => Ok(()),
            },
            Ok(Message::Batch(requests)) => self.answer_batch(&requests).await,
        }
    }

    /// Sends each response as it is made, so that a short batch cannot pile up a huge reply.
    async fn answer_batch(&mut self, requests: &[&RawValue]) -> io::Result<()> {
        let mut opened = false;
        for request in requests {
            if let Some(response) = self.call(request).await {
                self.send(&response.between(if opened { "," } else { "[" }, "")).await?;
                opened = true;
            }
        }
        if opened { self.send(b"]\n").await } else { Ok(()) }
    }

    async fn call<'a>(&self, request: &'a RawValue) -> Option<Response<'a>> {
        let Request { id, method, mut params } = match Request::parse(request) {
            Ok(request) => request,
            Err(response) => return Some(response),
        };
        params.descriptor.clone_from(&self.descriptor);
        self.slot.set_waiting_since(None);
        // Notifications touch no socket, so a flood of them would otherwise never yield.
        tokio::task::coop::consume_budget().await;
        let result = self.handler.call(&method, params).await;
        self.slot.set_waiting_since(Some(Instant::now()));
        Some(Response::new(id?, result))
    }

    async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        let write = tokio::task::unconstrained(self.stream.get_mut().stream.write_all(bytes));
        timeout(self.limits.stall, self.slot.unless_closing(write)).await?
    }

    async fn refuse(mut self, error: Error) -> io::Result<()> {
        self.send(&Response::refusal(error).between("", "\n")).await?;
        self.stream.get_mut().stream.shutdown().await?;
        let mut sink = tokio::io::sink();
        let discard = tokio::io::copy_buf(&mut self.stream, &mut sink);
        timeout(LINGER, self.slot.unless_closing(discard)).await?.map(drop)
    }
}
