//! A connection at rest, described to the next process. The layout is in `docs/formats.md`.
//!
//! A TLS session's keys cannot be taken out of it, so a connection under TLS is not described, and
//! closes when its server ends.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use queue_runtime::{Handover, HandoverRecord};

use super::connection::{BUFFER, Connection, Phase, Stage, Transmission};
use super::handshake::{Handshake, NextStep};
use super::options::MAX_CONTEXTS;
use super::selection::{Baseline, Context, Negotiated, Selection, View};
use super::slots::{DEPTH, Memory, PAGE, PAGES, Slot};
use super::socket::Client;
use super::{Exports, Shared};
use crate::stream::Stream;
use crate::wire::{Order, command};

/// The kinds of record. Another layout gets another kind.
const HANDSHAKE: u32 = 1;
const TRANSMISSION: u32 = 2;

const STEPS: [NextStep; 4] =
    [NextStep::ReadFlags, NextStep::ReadOption, NextStep::StartTls, NextStep::Close];

/// A record's payload as it is made: little-endian 64-bit numbers, and bytes after their count.
#[derive(Default)]
struct Writer(Vec<u8>);

impl Writer {
    fn number(&mut self, number: impl TryInto<u64>) -> &mut Self {
        self.0.extend(number.try_into().unwrap_or(u64::MAX).to_le_bytes());
        self
    }

    fn bytes(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.number(bytes.as_ref().len()).0.extend(bytes.as_ref());
        self
    }

    fn option(&mut self, number: Option<impl Into<u64>>) -> &mut Self {
        self.number(number.is_some()).number(number.map_or(0, Into::into))
    }

    fn baseline(&mut self, baseline: &Baseline) -> &mut Self {
        self.bytes(&baseline.name).option(baseline.id())
    }

    fn contexts(&mut self, contexts: &[Context]) {
        self.number(contexts.len());
        for context in contexts {
            match context {
                Context::Allocation => self.number(0),
                Context::Bitmap(baseline) => self.number(1).baseline(baseline),
            };
        }
    }

    fn handshake(
        &mut self,
        Handshake { next, has_padding, choices, input, output, .. }: &Handshake,
    ) {
        self.number(STEPS.iter().position(|step| step == next).unwrap_or_default());
        self.number(*has_padding).bytes(input).bytes(output).number(choices.is_structured);
        self.bytes(&choices.contexts.0).contexts(&choices.contexts.1);
    }

    fn transmission(&mut self, state: &Transmission) -> io::Result<()> {
        let Negotiated { disk, is_structured, contexts } = &*state.negotiated;
        self.number(state.memory.generation()?)
            .bytes(&disk.name)
            .option(disk.export.bdev.disk_id());
        match &disk.view {
            View::Whole => self.number(0),
            View::Overlay(baseline) => self.number(1).baseline(baseline),
            View::Patch(baseline) => self.number(2).baseline(baseline),
        };
        self.number(*is_structured).contexts(contexts);
        self.number(state.is_disconnecting).bytes(state.input.bytes()).bytes(state.output.bytes());
        self.number(state.pending.len());
        for (Slot { cookie, order, error, len, pages, .. }, stage) in &state.pending {
            self.number(*cookie).number(order.command).number(order.flags);
            self.number(order.offset).number(order.len).option(*error);
            match *stage {
                Stage::Arriving(had) => self.number(0).number(had),
                Stage::Unstarted => self.number(1).number(0),
                Stage::Done => self.number(2).number(0),
                Stage::Replying(sent) => self.number(3).number(sent),
            };
            self.number(*len);
            pages.iter().for_each(|&page| _ = self.number(page));
        }
        Ok(())
    }
}

/// A record's payload as it is read.
struct Reader<'a> {
    rest: &'a [u8],
    exports: &'a dyn Exports,
}

fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the description of its connection is malformed")
}

fn require(condition: bool) -> io::Result<()> {
    if condition { Ok(()) } else { Err(malformed()) }
}

impl<'a> Reader<'a> {
    fn number<T: TryFrom<u64>>(&mut self) -> io::Result<T> {
        let (number, rest) = self.rest.split_first_chunk().ok_or_else(malformed)?;
        self.rest = rest;
        u64::from_le_bytes(*number).try_into().map_err(|_| malformed())
    }

    fn at_most(&mut self, most: usize) -> io::Result<usize> {
        self.number().and_then(|number| require(number <= most).map(|()| number))
    }

    fn flag(&mut self) -> io::Result<bool> {
        self.at_most(1).map(|number| number == 1)
    }

    fn option<T: TryFrom<u64>>(&mut self) -> io::Result<Option<T>> {
        Ok(self.flag()?.then_some(self.number()?))
    }

    fn bytes(&mut self) -> io::Result<&'a [u8]> {
        let len = self.number()?;
        let (bytes, rest) = self.rest.split_at_checked(len).ok_or_else(malformed)?;
        self.rest = rest;
        Ok(bytes)
    }

    fn text(&mut self) -> io::Result<String> {
        String::from_utf8(self.bytes()?.into()).map_err(|_| malformed())
    }

    fn baseline(&mut self, disk: &str) -> io::Result<Baseline> {
        Ok(Baseline::find_again(self.exports, disk, self.text()?, self.option()?))
    }

    fn contexts(&mut self, disk: &str) -> io::Result<Vec<Context>> {
        let count = self.at_most(MAX_CONTEXTS)?;
        let context = |_| match self.flag()? {
            false => Ok(Context::Allocation),
            true => self.baseline(disk).map(Context::Bitmap),
        };
        (0..count).map(context).collect()
    }

    fn handshake(&mut self, shared: &Shared) -> io::Result<Handshake> {
        let mut handshake = Handshake::new(shared);
        (handshake.next, handshake.has_padding) =
            (STEPS[self.at_most(STEPS.len() - 1)?], self.flag()?);
        (handshake.input, handshake.output) = (self.bytes()?.into(), self.bytes()?.into());
        handshake.choices.is_structured = self.flag()?;
        let name = self.text()?;
        let disk = Selection::find(self.exports, &name).map_or(name.clone(), |disk| disk.name);
        handshake.choices.contexts = (name, self.contexts(&disk)?);
        Ok(handshake)
    }

    /// Finds the disk by its id, since it may have been renamed and another may have its name.
    fn disk(&mut self) -> io::Result<Selection> {
        let (name, id) = (self.text()?, self.option::<u64>()?);
        let find = |name: String| {
            let export = self.exports.find(&name)?;
            let is_same = export.bdev.disk_id().zip(id).is_none_or(|(now, then)| now == then);
            is_same.then_some((name, export))
        };
        let renamed = || self.exports.names().into_iter().find_map(find);
        let (name, export) = (find(name).or_else(|| id.and_then(|_| renamed())))
            .ok_or_else(|| io::Error::other("the disk that it had is no longer offered"))?;
        let view = match self.at_most(2)? {
            0 => View::Whole,
            1 => View::Overlay(self.baseline(&name)?),
            _ => View::Patch(self.baseline(&name)?),
        };
        Ok(Selection { export, view, name })
    }

    fn request(&mut self) -> io::Result<(Slot, Stage)> {
        let (cookie, command, flags) = (self.number()?, self.number()?, self.number()?);
        let order = Order { command, flags, offset: self.number()?, len: self.number()? };
        let error = self.option()?;
        let stage = match (self.at_most(3)?, self.number()?) {
            (0, had) if had <= order.payload() => Stage::Arriving(had),
            (1, _) => Stage::Unstarted,
            (2, _) if error.is_some() || command != command::BLOCK_STATUS => Stage::Done,
            (3, sent) if error.is_none() && sent < order.yields() => Stage::Replying(sent),
            _ => return Err(malformed()),
        };
        let len = self.at_most(usize::from(PAGES) * PAGE)?;
        require(error.is_some() || len == order.payload() + order.yields())?;
        let pages =
            (0..len.div_ceil(PAGE)).map(|_| self.number()).collect::<io::Result<Vec<_>>>()?;
        require(pages.iter().all(|&page| page < PAGES))?;
        Ok((Slot { cookie, order, error, len, pages, written: 0 }, stage))
    }

    fn transmission(
        &mut self,
        shared: &Shared,
        client: &Client,
        memory: Memory,
    ) -> io::Result<Box<Transmission>> {
        // To go on from an old description would repeat writes, and lose the place in the stream.
        if self.number::<u64>()? != memory.generation()? {
            return Err(io::Error::other("its connection has been served since it was described"));
        }
        let (disk, is_structured) = (self.disk()?, self.flag()?);
        let negotiated = Negotiated { contexts: self.contexts(&disk.name)?, disk, is_structured };
        let mut state = Transmission::with_memory(shared, client, negotiated, memory);
        state.is_disconnecting = self.flag()?;
        if state.is_disconnecting || state.departure.has_hung_up() {
            state.departure.begin(&shared.writers);
        }
        for buffer in [&mut state.input, &mut state.output] {
            let bytes = self.bytes()?;
            require(bytes.len() <= BUFFER)?;
            buffer.push(bytes);
        }
        for at in 0..self.at_most(DEPTH)? {
            let (slot, stage) = self.request()?;
            require(at == 0 || !matches!(stage, Stage::Replying(_)))?;
            state.pending.push((slot, stage));
        }
        Ok(state)
    }
}

impl Connection {
    /// Adds the connection to `handover`, unless it has ended or is under TLS.
    pub(super) fn save(&self, handover: &mut Handover) -> io::Result<()> {
        let (mut writer, socket) = (Writer::default(), self.client.stream.as_fd());
        writer.bytes(&self.client.name);
        match &self.phase {
            _ if self.client.stream.is_tls() => Ok(()),
            Phase::Ended(..) => Ok(()),
            Phase::Handshake(handshake) => {
                writer.handshake(handshake);
                handover.add_with(HANDSHAKE, &writer.0, [socket])
            }
            Phase::Transmission(state) => {
                writer.transmission(state)?;
                handover.add_with(TRANSMISSION, &writer.0, [socket, state.memory.file.as_fd()])
            }
        }
    }

    /// The connection that a record describes. This neither reads nor writes its socket.
    pub(super) fn restore(shared: &Arc<Shared>, record: HandoverRecord) -> io::Result<Self> {
        let mut reader = Reader { rest: &record.payload, exports: &*shared.exports };
        let mut fds = record.fds.into_iter();
        let mut next_fd = || fds.next().ok_or_else(malformed);
        let client = Client::new(Stream::inherited(next_fd()?), reader.text()?)?;
        let phase = match record.kind {
            HANDSHAKE => Phase::Handshake(reader.handshake(shared)?),
            TRANSMISSION => {
                let memory = Memory::adopt(next_fd()?.into())?;
                Phase::Transmission(reader.transmission(shared, &client, memory)?)
            }
            _ => return Err(malformed()),
        };
        require(reader.rest.is_empty())?;
        Ok(Self { shared: shared.clone(), phase, client })
    }
}
