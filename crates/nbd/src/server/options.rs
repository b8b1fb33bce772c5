//! The answers to a client's options, in what the specification calls "option haggling".

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, IntoBytes};

use super::Shared;
use super::selection::{Context, Negotiated, Selection};
use crate::wire::{
    BlockSizes, ExportInfo, MAX_PAYLOAD, MAX_STRING, OptionReply, answer, info, length, magic,
    option,
};

pub(super) const MAX_CONTEXTS: usize = 16;
const PREFERRED_BLOCK: u32 = 4096;

/// An error to answer an option with.
type Refusal = (u32, &'static str);
pub(super) const MALFORMED: Refusal = (answer::INVALID, "the option is malformed");

/// An option's data, as it is read.
pub(super) struct Fields<'a>(pub(super) &'a [u8]);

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

    pub(super) fn end(self) -> Result<(), Refusal> {
        if self.0.is_empty() { Ok(()) } else { Err(MALFORMED) }
    }
}

/// What a client's options have settled so far.
#[derive(Default)]
pub(super) struct Choices {
    pub(super) is_structured: bool,
    /// The contexts, with the name of the export that they were chosen for.
    pub(super) contexts: (String, Vec<Context>),
}

/// Answers one option.
pub(super) struct Responder<'a> {
    pub(super) shared: &'a Shared,
    pub(super) choices: &'a mut Choices,
    pub(super) answers: &'a mut Vec<u8>,
}

impl Responder<'_> {
    pub(super) fn answer(&mut self, option: u32, answer: u32, parts: &[&[u8]]) {
        let (magic, data) = (magic::OPTION_REPLY.into(), parts.concat());
        let (option, answer, len) = (option.into(), answer.into(), length(data.len()));
        self.answers.extend(OptionReply { magic, option, answer, len }.as_bytes());
        self.answers.extend(data);
    }

    fn find(&self, name: &str) -> Result<Selection, Refusal> {
        let unknown = (answer::UNKNOWN, "there is no such export; `nbdinfo --list` shows them");
        Selection::find(&*self.shared.exports, name).ok_or(unknown)
    }

    pub(super) fn describe(&self, disk: &Selection) -> ExportInfo {
        let (size, flags) =
            (disk.export.bdev.info().size(), disk.flags(self.choices.is_structured));
        ExportInfo { size: size.into(), flags: flags.into() }
    }

    pub(super) fn choose(&mut self, name: &str) -> Result<Negotiated, Refusal> {
        let disk = self.find(name)?;
        if self.shared.is_full() {
            return Err((answer::POLICY, "the export has as many connections as it allows"));
        }
        let (chosen_for, contexts) = std::mem::take(&mut self.choices.contexts);
        let contexts = if chosen_for == name { contexts } else { Vec::new() };
        Ok(Negotiated { disk, is_structured: self.choices.is_structured, contexts })
    }

    /// `INFO` and `GO`. The block sizes are given whether or not they were asked for.
    fn inform(&mut self, option: u32, mut fields: Fields) -> Result<Option<Negotiated>, Refusal> {
        let name = fields.text()?;
        (0..fields.take::<U16>()?.get()).try_for_each(|_| fields.take::<U16>().map(drop))?;
        fields.end()?;
        let chosen = (option == option::GO).then(|| self.choose(name)).transpose()?;
        let disk = chosen.as_ref().map_or_else(|| self.find(name).map(Some), |_| Ok(None))?;
        if let Some(disk) = disk.as_ref().or(chosen.as_ref().map(|chosen| &chosen.disk)) {
            let least = disk.export.bdev.info().block_size().bytes().into();
            let (preferred, most) = (PREFERRED_BLOCK.into(), MAX_PAYLOAD.into());
            let (export, sizes) = (self.describe(disk), BlockSizes { least, preferred, most });
            for (kind, body) in
                [(info::EXPORT, export.as_bytes()), (info::BLOCK_SIZE, sizes.as_bytes())]
            {
                self.answer(option, answer::INFO, &[U16::new(kind).as_bytes(), body]);
            }
        }
        Ok(chosen)
    }

    /// `LIST_META_CONTEXT` and `SET_META_CONTEXT`.
    fn query(&mut self, option: u32, mut fields: Fields) -> Result<(), Refusal> {
        let is_choice = option == option::SET_META_CONTEXT;
        if is_choice {
            self.choices.contexts.1.clear();
        }
        let (name, count) = (fields.text()?, fields.take::<U32>()?.get() as usize);
        if count > MAX_CONTEXTS {
            return Err((answer::TOO_BIG, "at most 16 contexts can be asked for"));
        } else if is_choice && !self.choices.is_structured {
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
        self.choices.contexts.0 = name.to_owned();
        for query in queries {
            let Some(context) = disk.context(exports, query) else { continue };
            let id = length(self.choices.contexts.1.len());
            self.answer(option, answer::META_CONTEXT, &[id.as_bytes(), query.as_bytes()]);
            self.choices.contexts.1.push(context);
        }
        Ok(())
    }

    /// Gives all but the last answer to an option, once TLS is settled.
    pub(super) fn consider(
        &mut self,
        option: u32,
        fields: Fields,
    ) -> Result<Option<Negotiated>, Refusal> {
        match option {
            option::INFO | option::GO => return self.inform(option, fields),
            option::LIST_META_CONTEXT | option::SET_META_CONTEXT => self.query(option, fields)?,
            option::STRUCTURED_REPLY => self.choices.is_structured = fields.end().map(|()| true)?,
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
