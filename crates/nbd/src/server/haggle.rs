//! "Option haggling": from the greeting to the choice of an export.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;

use executor::Watch;
use futures_lite::future::yield_now;
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, IntoBytes};

use super::exports::{Chosen, Context};
use super::{Shared, broken};
use crate::stream::Stream;
use crate::wire::{
    BlockSizes, ExportInfo, Greeting, MAX_PAYLOAD, MAX_STRING, OptionHeader, OptionReply, answer,
    handshake, info, length, magic, option,
};

const MAX_OPTION: usize = 64 << 10;
pub(super) const MAX_CONTEXTS: usize = 16;
const PREFERRED_BLOCK: u32 = 4096;

/// A connection that is ready for requests.
pub(super) struct Deal {
    pub(super) disk: Chosen,
    pub(super) is_structured: bool,
    /// By their ids.
    pub(super) contexts: Vec<Context>,
}

/// An error to answer an option with.
type Refusal = (u32, &'static str);
const MALFORMED: Refusal = (answer::INVALID, "the option is malformed");

/// An option's data, as it is read.
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn take<T: FromBytes>(&mut self) -> Result<T, Refusal> {
        let (value, rest) = T::read_from_prefix(self.0).map_err(|_| MALFORMED)?;
        self.0 = rest;
        Ok(value)
    }

    fn text(&mut self) -> Result<&'a str, Refusal> {
        let len = self.take::<U32>()?.get() as usize;
        let (text, rest) = self.0.split_at_checked(len).ok_or(MALFORMED)?;
        self.0 = rest;
        if len > MAX_STRING {
            return Err((answer::TOO_BIG, "a name has at most 4096 bytes"));
        }
        str::from_utf8(text).map_err(|_| MALFORMED)
    }

    fn end(self) -> Result<(), Refusal> {
        if self.0.is_empty() { Ok(()) } else { Err(MALFORMED) }
    }
}

/// The state of one client's haggling, and the answers that are still to be sent.
struct Table<'a> {
    shared: &'a Shared,
    is_structured: bool,
    /// With the name of the export that they were chosen for.
    contexts: (String, Vec<Context>),
    answers: Vec<u8>,
}

impl Table<'_> {
    fn answer(&mut self, option: u32, answer: u32, parts: &[&[u8]]) {
        let (magic, data) = (magic::OPTION_REPLY.into(), parts.concat());
        let (option, answer, len) = (option.into(), answer.into(), length(data.len()));
        self.answers.extend(OptionReply { magic, option, answer, len }.as_bytes());
        self.answers.extend(data);
    }

    fn find(&self, name: &str) -> Result<Chosen, Refusal> {
        let unknown = (answer::UNKNOWN, "there is no such export; `nbdinfo --list` shows them");
        Chosen::find(&*self.shared.exports, name).ok_or(unknown)
    }

    fn describe(&self, disk: &Chosen) -> ExportInfo {
        let (size, flags) = (disk.export.bdev.info().size(), disk.flags(self.is_structured));
        ExportInfo { size: size.into(), flags: flags.into() }
    }

    fn deal(&mut self, name: &str) -> Result<Deal, Refusal> {
        let disk = self.find(name)?;
        if self.shared.is_full() {
            return Err((answer::POLICY, "the export has as many connections as it allows"));
        }
        let (chosen_for, contexts) = std::mem::take(&mut self.contexts);
        let contexts = if chosen_for == name { contexts } else { Vec::new() };
        Ok(Deal { disk, is_structured: self.is_structured, contexts })
    }

    /// `INFO` and `GO`. The block sizes are given whether or not they were asked for.
    fn inform(&mut self, option: u32, mut fields: Fields) -> Result<Option<Deal>, Refusal> {
        let name = fields.text()?;
        (0..fields.take::<U16>()?.get()).try_for_each(|_| fields.take::<U16>().map(drop))?;
        fields.end()?;
        let deal = (option == option::GO).then(|| self.deal(name)).transpose()?;
        let disk = deal.as_ref().map_or_else(|| self.find(name).map(Some), |_| Ok(None))?;
        if let Some(disk) = disk.as_ref().or(deal.as_ref().map(|deal| &deal.disk)) {
            let least = disk.export.bdev.info().block_size().bytes().into();
            let (preferred, most) = (PREFERRED_BLOCK.into(), MAX_PAYLOAD.into());
            let (export, sizes) = (self.describe(disk), BlockSizes { least, preferred, most });
            for (kind, body) in
                [(info::EXPORT, export.as_bytes()), (info::BLOCK_SIZE, sizes.as_bytes())]
            {
                self.answer(option, answer::INFO, &[U16::new(kind).as_bytes(), body]);
            }
        }
        Ok(deal)
    }

    /// `LIST_META_CONTEXT` and `SET_META_CONTEXT`.
    fn query(&mut self, option: u32, mut fields: Fields) -> Result<(), Refusal> {
        let is_choice = option == option::SET_META_CONTEXT;
        if is_choice {
            self.contexts.1.clear();
        }
        let (name, count) = (fields.text()?, fields.take::<U32>()?.get() as usize);
        if count > MAX_CONTEXTS {
            return Err((answer::TOO_BIG, "at most 16 contexts can be asked for"));
        } else if is_choice && !self.is_structured {
            return Err((answer::INVALID, "contexts need structured replies"));
        }
        let queries = (0..count).map(|_| fields.text()).collect::<Result<Vec<_>, _>>()?;
        fields.end()?;
        let (disk, exports) = (self.find(name)?, &*self.shared.exports);
        if !is_choice {
            let fits =
                |name: &str, it: &str| it == name || it.ends_with(':') && name.starts_with(it);
            for name in disk.context_names(exports) {
                if queries.is_empty() || queries.iter().any(|query| fits(&name, query)) {
                    self.answer(option, answer::META_CONTEXT, &[&[0; 4], name.as_bytes()]);
                }
            }
            return Ok(());
        }
        self.contexts.0 = name.to_owned();
        for query in queries {
            let Some(context) = disk.context(exports, query) else { continue };
            let id = length(self.contexts.1.len());
            self.answer(option, answer::META_CONTEXT, &[id.as_bytes(), query.as_bytes()]);
            self.contexts.1.push(context);
        }
        Ok(())
    }

    /// All but the last answer to an option, once TLS is settled.
    fn consider(&mut self, option: u32, fields: Fields) -> Result<Option<Deal>, Refusal> {
        match option {
            option::INFO | option::GO => return self.inform(option, fields),
            option::LIST_META_CONTEXT | option::SET_META_CONTEXT => self.query(option, fields)?,
            option::STRUCTURED_REPLY => self.is_structured = fields.end().map(|()| true)?,
            option::LIST => {
                fields.end()?;
                for name in self.shared.exports.names() {
                    let len = length(name.len());
                    self.answer(option, answer::SERVER, &[len.as_bytes(), name.as_bytes()]);
                }
            }
            option::STARTTLS if self.shared.tls.is_some() => return Err(MALFORMED),
            option::STARTTLS => return Err((answer::POLICY, "this export has no TLS")),
            _ => return Err((answer::UNSUPPORTED, "the option is unknown")),
        }
        Ok(None)
    }
}

/// A client's socket. Reading takes no byte beyond what is asked for, so none that was sent in
/// plain text can pass for one that was sent under TLS.
pub(super) struct Line {
    pub(super) stream: Stream,
    pub(super) watch: Watch<OwnedFd>,
}

impl Line {
    async fn fill(&mut self, mut bytes: &mut [u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let read = |_: &_| match self.stream.read(bytes)? {
                0 => self.stream.flush().and(Err(ErrorKind::WouldBlock.into())),
                count => Ok(count),
            };
            let count = self.watch.retry(read).await?;
            bytes = &mut bytes[count..];
        }
        Ok(())
    }

    async fn receive<T: FromBytes + IntoBytes>(&mut self) -> io::Result<T> {
        let mut message = T::new_zeroed();
        self.fill(message.as_mut_bytes()).await.map(|()| message)
    }

    async fn send(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        let write = |_: &_| loop {
            let count = self.stream.write(bytes)?;
            bytes = &bytes[count..];
            match self.stream.flush()? {
                true if bytes.is_empty() => return Ok(()),
                true if count > 0 => {}
                _ => return Err(ErrorKind::WouldBlock.into()),
            }
        };
        self.watch.retry(write).await
    }
}

/// `None` if the client only looked. The last answers are returned unsent, so that the caller can
/// count the connection before anything else runs.
pub(super) async fn haggle(
    shared: &Shared,
    line: &mut Line,
) -> io::Result<Option<(Deal, Vec<u8>)>> {
    let offered = handshake::FIXED_NEWSTYLE | handshake::NO_ZEROES;
    let (magic, style) = (magic::GREETING.into(), magic::OPTION.into());
    line.send(Greeting { magic, style, flags: offered.into() }.as_bytes()).await?;
    let flags = line.receive::<U32>().await?.get();
    if flags & !u32::from(offered) != 0 {
        return Err(broken("its flags are not NBD's"));
    }
    let (contexts, answers) = Default::default();
    let mut table = Table { shared, is_structured: false, contexts, answers };
    loop {
        let header: OptionHeader = line.receive().await?;
        let (option, len) = (header.option.get(), header.len.get() as usize);
        if header.magic != magic::OPTION || len > MAX_OPTION {
            return Err(broken("it sent what is no option, or one of over 64 KiB"));
        }
        let mut data = vec![0; len];
        line.fill(&mut data).await?;
        let tls = shared.tls.as_ref().filter(|_| !line.stream.is_tls());
        let verdict = match option {
            option::ABORT => Ok(None),
            option::STARTTLS if tls.is_some() => Fields(&data).end().map(|()| None),
            option::EXPORT_NAME if tls.is_some() => return Err(broken("it did not start TLS")),
            _ if tls.is_some() => Err((answer::TLS_REQUIRED, "this export needs TLS")),
            option::EXPORT_NAME => {
                let name = str::from_utf8(&data).map_err(|_| MALFORMED);
                let deal = name.and_then(|name| table.deal(name)).map_err(|it| broken(it.1))?;
                let has_padding = flags & u32::from(handshake::NO_ZEROES) == 0;
                let padding = vec![0; if has_padding { handshake::PADDING } else { 0 }];
                let last = [table.describe(&deal.disk).as_bytes(), &padding].concat();
                return Ok(Some((deal, last)));
            }
            _ => table.consider(option, Fields(&data)),
        };
        let (answer, text) = verdict.as_ref().err().copied().unwrap_or((answer::ACK, ""));
        table.answer(option, answer, &[text.as_bytes()]);
        if let Ok(Some(deal)) = verdict {
            return Ok(Some((deal, table.answers)));
        }
        line.send(&std::mem::take(&mut table.answers)).await?;
        match tls {
            _ if option == option::ABORT => return Ok(None),
            Some(tls) if answer == answer::ACK => {
                line.stream.start_tls(tls.session().map_err(io::Error::other)?);
            }
            // A client that never pauses must not keep out the others, or its own deadline.
            _ => yield_now().await,
        }
    }
}
