//! Opens a plain disk, unless its key, its settings or its base are not the ones that it had.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::sync::Arc;

use bdev::{Crypt, CryptError, Scan, SetupIo, Signature};
use uuid::Uuid;

use super::base::{Base, Place, Undo, problem, unreadable};
use super::records::{Entry, Record, Records, Settings, key_check};
use super::sample::{self, Sample};
use super::tracker::Tracker;
use super::{CryptSpec, Pin, Refusal, Unlocked, or_adopt};
use crate::Context;
use engine::topology::Problem;

/// One attempt to open a plain disk, with what is remembered of it and of all others.
pub(super) struct Attempt<'a> {
    spec: &'a CryptSpec,
    cx: &'a Context<'a>,
    key: &'a [u8],
    place: Place,
    own: Option<Arc<Entry>>,
    others: Vec<Arc<Entry>>,
}

fn random_id() -> String {
    Uuid::new_v4().simple().to_string()
}

impl<'a> Attempt<'a> {
    pub(super) fn new(
        spec: &'a CryptSpec,
        cx: &'a Context,
        key: &'a [u8],
    ) -> Result<Self, Problem> {
        let mut others = match Records::of(cx).load() {
            // The last daemon serves this disk, so nothing has to be judged.
            Err(_) if cx.handover.is_some() => Vec::new(),
            loaded => loaded?,
        };
        let pin = cx.pinned::<Pin>();
        let own =
            others.extract_if(.., |it| matches!(&pin, Some(Pin::Plain(id)) if *id == it.id)).next();
        Ok(Self { spec, cx, key, place: Place::of(cx, &spec.base), own, others })
    }

    fn open(&self, base: &Base) -> Result<Arc<Crypt>, Refusal> {
        let options = (self.spec.options())
            .iv_offset(self.spec.iv_offset.0)
            .iv_large_sectors(self.spec.iv_large_sectors);
        match options.open(base.bdev.clone(), self.spec.cipher(), self.key) {
            Ok(crypt) => Ok(Arc::new(crypt)),
            Err(CryptError::NotPlain) => {
                let luks = SetupIo::new(base.bdev.clone()).ok().and_then(|mut it| it.luks().ok());
                let cause = "the base has a LUKS header, which plain encryption would overwrite";
                let remedy = format!("set format = \"luks{}\"", luks.map_or(2, |it| it.version));
                Err(Refusal::Guard(Problem::new(cause, remedy).under("base")))
            }
            Err(error @ (CryptError::KeyLength { .. } | CryptError::WeakKey)) => {
                Err(Problem::from_error(error).under("key_file").into())
            }
            Err(error) => Err(problem(error).into()),
        }
    }

    fn settings(&self) -> Settings {
        let sector_size = self.spec.sector_size.unwrap_or_default().bytes();
        Settings {
            cipher: self.spec.cipher().to_string(),
            sector_size,
            iv_offset: self.spec.iv_offset.0,
            // This setting makes no difference to sectors of 512 bytes.
            iv_large_sectors: self.spec.iv_large_sectors && sector_size > 512,
        }
    }

    /// Refuses a key or a setting that `record` does not have.
    fn compare(&self, record: &Record) -> Result<(), Refusal> {
        let (then, now) = (&record.settings, self.settings());
        let disk = match record.name == self.cx.id.name.as_str() {
            true => "the disk".to_owned(),
            false => format!("the disk, which bdev {:?} served,", record.name),
        };
        let differs = |key, value: &dyn ToString| {
            let value = value.to_string();
            let cause = format!("{disk} was encrypted with {key} = {value}, and would be noise");
            (key, cause, format!("give {value}"))
        };
        let (key, cause, remedy) = if then.cipher != now.cipher {
            differs("cipher", &then.cipher)
        } else if then.sector_size != now.sector_size {
            differs("sector_size", &then.sector_size)
        } else if then.iv_offset != now.iv_offset {
            differs("iv_offset", &then.iv_offset)
        } else if then.iv_large_sectors != now.iv_large_sectors {
            differs("iv_large_sectors", &then.iv_large_sectors)
        } else if !record.has_key(self.key) {
            let cause = format!("{disk} was encrypted with another key, and would be noise");
            ("key_file", cause, "give the key that it had".to_owned())
        } else {
            return Ok(());
        };
        let remedy = or_adopt(self.cx, &remedy, "this is right for what the base holds");
        Err(Refusal::Guard(Problem::new(cause, remedy).under(key)))
    }

    fn unencrypted(&self, what: &str) -> Refusal {
        let base = self.spec.base.as_str();
        let cause = format!("{base:?} holds {what} that is not encrypted, which is left untouched");
        let remedy = "use a blank bdev, and copy the data in through the encrypted one";
        Refusal::Guard(Problem::new(cause, remedy).under("base"))
    }

    fn replaced(&self, holds: &str) -> Refusal {
        let cause = format!("{:?} {holds}, and a guest would read noise", self.spec.base.as_str());
        let remedy = or_adopt(self.cx, "put the disk's storage back", "this is meant");
        Refusal::Guard(Problem::new(cause, remedy).under("base"))
    }

    fn is_here(&self, record: &Record) -> bool {
        self.place.address.as_ref() == Some(&record.place)
    }

    fn is_volatile(&self) -> bool {
        self.cx.stack.is_volatile(self.cx.id)
    }

    /// Opens the disk if all is well, and writes nothing.
    fn admit(&self, base: &Base) -> Result<(Arc<Crypt>, Sample), Refusal> {
        let crypt = self.open(base)?;
        let sample = self.sample(base, &crypt)?;
        let is_blank = || match sample.data_at {
            Some(_) => Ok(false),
            None => base.scan().map(|it| !matches!(it, Scan::Data(_))).map_err(unreadable),
        };
        match &self.own {
            // A RAM disk that starts empty may have a new key each time.
            Some(_) if self.is_volatile() && self.cx.own_bdev().is_none() && is_blank()? => {}
            Some(own) => self.judge_known(own, &sample, is_blank)?,
            None => self.judge_new(base, &sample, is_blank)?,
        }
        Ok((crypt, sample))
    }

    fn sample(&self, base: &Base, crypt: &Arc<Crypt>) -> Result<Sample, Problem> {
        let mut related = self.own.iter().chain(self.others.iter().filter(|it| self.is_here(it)));
        let hint = related.find_map(|record| record.sample.data_at);
        Sample::take(base, crypt, [hint, None]).map_err(unreadable)
    }

    /// A guest can overwrite every sampled sector, with noise too, so their change proves little
    /// unless none has run since. But it cannot choose ciphertext, nor zero it without discards.
    fn judge_known(
        &self,
        own: &Record,
        now: &Sample,
        is_blank: impl Fn() -> Result<bool, Problem>,
    ) -> Result<(), Refusal> {
        let then = &own.sample;
        let is_moved = !self.is_here(own);
        let is_settled = is_moved || own.is_closed && !self.place.is_migratable;
        if let Some(what) = &now.signature
            && now.signature != then.signature
            && !now.overlaps(then)
        {
            return Err(self.unencrypted(what));
        }
        self.compare(own)?;
        if now.overlaps(then) {
            return Ok(());
        }
        if then.data_at.is_some() && (is_settled || !own.discard) && is_blank()? {
            return Err(self.replaced("held the encrypted disk and is now blank"));
        }
        let is_foreign =
            |it: &&Arc<Entry>| now.overlaps(&it.sample) && (is_settled || !it.has_key(self.key));
        if let Some(other) = self.others.iter().find(is_foreign) {
            return Err(self.replaced(&format!("holds the disk of bdev {:?}", other.name)));
        }
        if is_settled && then.is_legible && !now.is_legible {
            return Err(self.replaced("holds another disk than before"));
        }
        Ok(())
    }

    fn judge_new(
        &self,
        base: &Base,
        now: &Sample,
        is_blank: impl Fn() -> Result<bool, Problem>,
    ) -> Result<(), Refusal> {
        let options = self.cx.options;
        if matches!(self.cx.pinned(), Some(Pin::Luks(_))) && !self.is_volatile() {
            return Err(self.replaced("held a LUKS volume and has no header now"));
        }
        let mut related: Vec<_> =
            self.others.iter().filter(|it| now.overlaps(&it.sample)).collect();
        if related.is_empty() {
            related.extend(self.others.iter().filter(|it| self.is_here(it)));
        }
        // The bdev was saved before there were records, and is trusted as it is.
        if related.is_empty() && options.is_known && !options.adopt {
            return Ok(());
        }
        if let Some(what) = &now.signature
            && related.iter().all(|it| it.sample.signature != now.signature)
            && !(options.adopt && now.is_legible)
        {
            return Err(self.unencrypted(what));
        }
        match related.last() {
            _ if options.adopt || related.iter().any(|it| self.compare(it).is_ok()) => Ok(()),
            Some(latest) if !is_blank()? => self.compare(latest),
            _ if now.is_of_spdk(base, self.key).map_err(unreadable)? => {
                let cause = "SPDK has encrypted the base with other IVs, and it would be noise";
                let remedy = "copy its data out under SPDK, then use `vhost-target image import`";
                Err(Refusal::Guard(Problem::new(cause, remedy).under("base")))
            }
            _ => Ok(()),
        }
    }

    /// Predicts a refusal, as far as that can be done with the bases that run.
    pub(super) fn predict(&self) -> Result<(), Refusal> {
        if let Ok(base) = Base::of(self.cx, &self.spec.base) {
            return self.admit(&base).map(drop);
        }
        let options = self.cx.options;
        let is_new = !options.is_known && !options.adopt;
        match (&self.own, self.signature_in_file()) {
            (Some(own), _) if !self.is_volatile() => self.compare(own),
            (None, Some(what))
                if is_new && self.others.iter().all(|it| it.sample.signature.is_none()) =>
            {
                Err(self.unencrypted(&what))
            }
            _ => Ok(()),
        }
    }

    /// A LUKS header is left for `open`, which has a better remedy.
    fn signature_in_file(&self) -> Option<String> {
        let (path, offset) = self.place.file.as_ref().filter(|(path, _)| path.is_file())?;
        let (mut file, mut start) = (File::open(path).ok()?, Vec::new());
        file.seek(SeekFrom::Start(*offset)).ok()?;
        file.take(Signature::SPAN as u64).read_to_end(&mut start).ok()?;
        sample::signature(start).filter(|what| !what.contains("LUKS"))
    }

    pub(super) fn start(mut self, base: Base) -> Result<Unlocked, Problem> {
        let (crypt, sample, undo) = match self.admit(&base) {
            Ok((crypt, sample)) => (crypt, sample, Undo::Nothing),
            Err(Refusal::Guard(_)) if self.cx.options.erase => {
                // The record of a disk that is elsewhere goes on guarding that disk.
                self.others.extend(self.own.take());
                let undo = base.erase()?;
                let opened = self.open(&base).map_err(Problem::from);
                match opened.and_then(|crypt| Ok((self.sample(&base, &crypt)?, crypt))) {
                    Ok((sample, crypt)) => (crypt, sample, undo),
                    Err(problem) => return undo.apply(&base, false).and(Err(problem)),
                }
            }
            Err(refusal) => return Err(refusal.into()),
        };
        match self.track(&base, &crypt, sample, random_id()) {
            Ok(tracker) => {
                Ok(Unlocked { tracker: Some(tracker), ..Unlocked::new(crypt, base, undo) })
            }
            Err(problem) => undo.apply(&base, false).and(Err(problem)),
        }
    }

    /// Takes over from the last daemon, which goes on with the same record if the upgrade fails.
    pub(super) fn resume(self, base: Base) -> Result<Unlocked, Problem> {
        let crypt = self.open(&base)?;
        let (sample, run) = match &self.own {
            Some(own) => (own.sample.clone(), own.run.clone()),
            None => (self.sample(&base, &crypt).unwrap_or_default(), random_id()),
        };
        let tracker = Some(self.track(&base, &crypt, sample, run)?);
        Ok(Unlocked { tracker, ..Unlocked::new(crypt, base, Undo::Nothing) })
    }

    fn track(
        self,
        base: &Base,
        crypt: &Arc<Crypt>,
        sample: Sample,
        run: String,
    ) -> Result<Tracker, Problem> {
        let id = self.own.as_ref().map_or_else(random_id, |own| own.id.clone());
        self.cx.pin(Pin::Plain(id.clone()));
        let record = Record {
            key_check: key_check(&id, self.key),
            id,
            run,
            name: self.cx.id.name.as_str().to_owned(),
            place: self.place.address.clone().unwrap_or_default(),
            settings: self.settings(),
            discard: self.spec.discard,
            is_closed: false,
            sample,
        };
        let displaced = match &self.own {
            Some(own) => vec![own.clone()],
            None => self.others.iter().filter(|it| self.is_here(it)).cloned().collect(),
        };
        let options = self.cx.options;
        let is_known = options.is_known && !options.adopt && !options.erase;
        let records = Records::of(self.cx);
        Tracker::start((base, crypt), records, (record, displaced), is_known)
    }
}
