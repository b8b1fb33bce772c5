//! A remote disk, which can fall silent or go out of reach.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use bdev::{Bdev, Channel, Fault, Faulty, Info, Op, Opening, Request};

use crate::Member;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Behaviour {
    Well,
    /// It takes requests and answers none, as behind a partition.
    Silent,
    /// Its connection has closed.
    Gone,
}

#[derive(Debug)]
pub(super) struct Server {
    link: Faulty,
    is_reachable: AtomicBool,
    connections: AtomicU64,
    /// The reads that it has served, and the bytes of the requests that it has held.
    pub(super) reads: Arc<AtomicU64>,
    pub(super) held: Arc<AtomicU64>,
    /// Whether every write is durable, as it is if only the client's host can be lost.
    writes_through: bool,
}

impl Server {
    pub(super) fn new(disk: Arc<dyn Bdev>, writes_through: bool) -> Arc<Self> {
        let (is_reachable, connections, reads, held) = Default::default();
        let link = Faulty::new(disk);
        let server = Self { link, is_reachable, connections, reads, held, writes_through };
        server.set(Behaviour::Well);
        Arc::new(server)
    }

    pub(super) fn member(self: &Arc<Self>, n: usize) -> Member {
        Member::new(&n.to_string(), self.clone())
    }

    pub(super) fn set(&self, behaviour: Behaviour) {
        let is_reachable = behaviour != Behaviour::Gone;
        self.connections.fetch_add((is_reachable && !self.is_reachable()).into(), SeqCst);
        self.is_reachable.store(is_reachable, SeqCst);
        let (reads, held) = (self.reads.clone(), self.held.clone());
        self.link.set_rule(move |request| {
            match behaviour {
                Behaviour::Well => reads.fetch_add((request.op() == Op::Read).into(), SeqCst),
                _ => held.fetch_add(request.size(), SeqCst),
            };
            (behaviour != Behaviour::Well).then_some(Fault::Hold)
        });
    }
}

impl Bdev for Server {
    fn info(&self) -> Info {
        self.link.info()
    }

    fn open(&self, opening: &Opening<'_>) -> io::Result<Box<dyn Channel>> {
        let channel = self.link.open(opening)?;
        Ok(if self.writes_through { Box::new(WriteThrough(channel)) } else { channel })
    }

    fn is_remote(&self) -> bool {
        true
    }

    fn is_reachable(&self) -> bool {
        self.is_reachable.load(SeqCst)
    }

    fn reconnect_generation(&self) -> u64 {
        self.connections.load(SeqCst)
    }
}

struct WriteThrough(Box<dyn Channel>);

impl Channel for WriteThrough {
    fn submit(&mut self, mut request: Request) {
        request.set_fua(!matches!(request.op(), Op::Read | Op::Flush));
        self.0.submit(request);
    }

    fn poll(&mut self, done: &mut Vec<Request>) {
        self.0.poll(done);
    }
}
