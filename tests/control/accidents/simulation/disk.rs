//! A client of one export, which holds every reply against a model of the disk.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use rig::WAIT_TIMEOUT;
use rig::remote::{NbdClient, NbdRequest};

pub(super) const BLOCKS: usize = 512;
const BLOCK: usize = 4096;

/// How long a request is waited for while it may be held. It is looked at again later.
const GLANCE: Duration = Duration::from_millis(2);

/// What a block may hold, each as the word that fills it. There are several after a write whose
/// reply never came.
pub(super) type Model = Vec<Vec<u32>>;

#[derive(Clone, Copy, Debug)]
pub(super) enum Io {
    Read { first: usize, count: usize },
    Write { first: usize, count: usize, word: u32 },
    Zero { first: usize, count: usize },
    Trim { first: usize, count: usize },
    Flush,
}

/// What a disk owes its client.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) enum Service {
    /// Every request succeeds.
    Full,
    /// A request may wait, but must not fail.
    Held,
    /// A request may fail, and the export may be gone.
    Refused,
}

pub(super) struct Disk {
    pub(super) name: &'static str,
    pub(super) model: Model,
    /// Whether it may have changes that no flush has covered.
    pub(super) is_dirty: bool,
    socket: PathBuf,
    client: Option<NbdClient>,
    pending: Option<Io>,
}

impl Disk {
    pub(super) fn new(name: &'static str, socket: PathBuf) -> Self {
        Self { name, model: blank(), is_dirty: false, socket, client: None, pending: None }
    }

    /// Starts `io`, unless the last request is still held.
    pub(super) fn run(&mut self, io: Io, service: Service) -> Result<()> {
        self.settle(service)?;
        if self.pending.is_some() {
            return Ok(());
        }
        if self.client.is_none() {
            match NbdClient::connect(&self.socket) {
                Ok(client) => self.client = Some(client),
                // A stack cannot start while its storage is away.
                Err(_) if service != Service::Full => return Ok(()),
                Err(error) => bail!("{} is not served: {error}", self.name),
            }
        }
        let bytes = |blocks: usize| u32::try_from(blocks * BLOCK).unwrap();
        let data;
        let (first, request) = match io {
            Io::Read { first, count } => (first, NbdRequest::Read(bytes(count))),
            Io::Write { first, count, word } => {
                data = word.to_le_bytes().repeat(count * BLOCK / size_of::<u32>());
                (first, NbdRequest::Write(&data))
            }
            Io::Zero { first, count } => (first, NbdRequest::WriteZeroes(bytes(count))),
            Io::Trim { first, count } => (first, NbdRequest::Trim(bytes(count))),
            Io::Flush => (0, NbdRequest::Flush),
        };
        if let Some((blocks, word)) = change(io) {
            self.model[blocks].iter_mut().for_each(|words| words.push(word));
            self.is_dirty = true;
        }
        self.pending = Some(io);
        let sent = self.client.as_mut().unwrap().send(bytes(first).into(), request);
        sent.map_or_else(|error| self.fail(io, &error, service), |()| Ok(()))?;
        self.settle(service)
    }

    /// Takes the reply to the last request, if it is due or has come.
    pub(super) fn settle(&mut self, service: Service) -> Result<()> {
        let Some((io, client)) = self.pending.zip(self.client.as_mut()) else { return Ok(()) };
        match client.reply_within(if service == Service::Full { WAIT_TIMEOUT } else { GLANCE }) {
            None if service == Service::Full => bail!("{}: {io:?} is still held", self.name),
            None => Ok(()),
            Some(Err(error)) => self.fail(io, &error, service),
            Some(Ok(data)) => {
                self.pending = None;
                self.succeed(io, &data)
            }
        }
    }

    fn fail(&mut self, io: Io, error: &io::Error, service: Service) -> Result<()> {
        ensure!(service == Service::Refused, "{}: {io:?} failed: {error}", self.name);
        self.leave();
        Ok(())
    }

    fn succeed(&mut self, io: Io, data: &[u8]) -> Result<()> {
        match io {
            Io::Read { first, .. } => {
                for (index, block) in (first..).zip(data.chunks(BLOCK)) {
                    // A write that was cut short may have reached only some sectors.
                    for sector in block.chunks(512) {
                        let word = u32::from_le_bytes(sector[..4].try_into().unwrap());
                        let (name, words) = (self.name, &self.model[index]);
                        let is_right = sector[4..] == sector[..508] && words.contains(&word);
                        ensure!(
                            is_right,
                            "wrong data: block {index} of {name} has {word}, not one of {words:?}"
                        );
                    }
                }
            }
            Io::Flush => self.is_dirty = false,
            Io::Trim { .. } => {}
            Io::Write { .. } | Io::Zero { .. } => {
                let (blocks, word) = change(io).unwrap();
                self.model[blocks].fill(vec![word]);
            }
        }
        Ok(())
    }

    /// Hangs up, whether or not a request is held.
    pub(super) fn leave(&mut self) {
        (self.client, self.pending) = (None, None);
    }

    pub(super) fn read_all(&mut self, service: Service) -> Result<()> {
        self.run(Io::Read { first: 0, count: BLOCKS }, service)
    }
}

pub(super) fn blank() -> Model {
    vec![vec![0]; BLOCKS]
}

fn change(io: Io) -> Option<(std::ops::Range<usize>, u32)> {
    match io {
        Io::Write { first, count, word } => Some((first..first + count, word)),
        Io::Zero { first, count } | Io::Trim { first, count } => Some((first..first + count, 0)),
        Io::Read { .. } | Io::Flush => None,
    }
}
