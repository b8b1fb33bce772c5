//! `kind = "crypt"`.

mod base;
mod handover;
mod luks;
mod plain;
mod records;
mod sample;
mod tracker;

use std::path::PathBuf;
use std::sync::Arc;

use bdev::{Bdev, BlockSize, Cipher, Crypt, CryptError, CryptOptions, Info};
use control_api::status::{BdevKindStatus, CryptStatus, Details};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use self::base::{Base, Undo};
use self::plain::Attempt;
use self::tracker::Tracker;
use crate::key_file::KeyFile;
use crate::{Context, HandoverState, Instance, PreflightInput, ResourceSpec, Running, Use};
use engine::topology::size::Size;
use engine::topology::spec::{Folder, spec};
use engine::topology::value::{Value, parsed, words};
use engine::topology::{Name, Problem, Resource, schema};

const LAST_KEY_SLOT: u64 = 31;

words! {
    enum Format { Plain = "plain", Luks2 = "luks2", Luks1 = "luks1", Luks = "luks" }
}

words! {
    enum CipherName { Xts = "aes-xts-plain64", Essiv = "aes-cbc-essiv:sha256" }
}

impl From<CipherName> for Cipher {
    fn from(name: CipherName) -> Self {
        match name {
            CipherName::Xts => Self::AesXtsPlain64,
            CipherName::Essiv => Self::AesCbcEssivSha256,
        }
    }
}

/// A number that TOML can hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Whole(u64);

impl Value for Whole {
    const PLACEHOLDER: &'static str = "NUMBER";
    const EXPECTED: &'static str = "a whole number";

    fn read(json: &Json, _: Folder) -> Result<Self, Problem> {
        parsed(json, |text| text.parse::<i64>().ok()?.try_into().ok().map(Self))
    }

    fn write(&self) -> Json {
        self.0.into()
    }

    fn schema() -> Json {
        schema::whole(0, i64::MAX.unsigned_abs())
    }
}

spec! {
    struct CryptSpec {
        /// The bdev that holds the ciphertext
        base: Name,
        /// "luks2" or "luks" opens a LUKS volume or makes one on a blank base, "luks1" only opens
        /// one, and "plain" has no header [default: plain]
        format: Format = Format::Plain,
        /// aes-xts-plain64 or aes-cbc-essiv:sha256 [default: the first, or the header's]
        cipher: Option<CipherName>,
        /// A file of raw bytes: the key itself, or for LUKS a keyslot's key file
        key_file: Option<PathBuf>,
        /// For LUKS, a file whose first line is a keyslot's passphrase
        passphrase_file: Option<PathBuf>,
        /// For LUKS, the one keyslot to try [default: all]
        key_slot: Option<Whole>,
        /// The unit of encryption, 512 or 4096 [default: 512, or the header's]
        sector_size: Option<BlockSize>,
        /// For plain, cryptsetup's --skip: the first IV, in units of 512 bytes [default: 0]
        iv_offset: Whole = Whole(0),
        /// For plain, count IVs in sectors and not in units of 512 bytes
        iv_large_sectors: bool = false,
        /// Pass discards on, which shows on the base what is unused
        discard: bool = false,
    }
}

/// Which disk a bdev has.
#[derive(Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Pin {
    /// The volume's UUID.
    Luks(String),
    /// The id of the disk's [record](records).
    Plain(String),
}

/// Why a bdev cannot start.
enum Refusal {
    /// The base holds something else than this disk, which only erasing it may overwrite.
    Guard(Problem),
    Failure(Problem),
}

impl From<Problem> for Refusal {
    fn from(problem: Problem) -> Self {
        Self::Failure(problem)
    }
}

impl From<Refusal> for Problem {
    fn from((Refusal::Guard(problem) | Refusal::Failure(problem)): Refusal) -> Self {
        problem
    }
}

fn or_adopt(cx: &Context, remedy: &str, condition: &str) -> String {
    format!("{remedy}, or if {condition}, add `--adopt {}`", cx.id.name.as_str())
}

impl CryptSpec {
    fn secret(&self) -> Result<KeyFile<'_>, Problem> {
        match (&self.key_file, &self.passphrase_file) {
            (Some(path), None) => Ok(KeyFile { key: "key_file", path }),
            (None, Some(path)) => Ok(KeyFile { key: "passphrase_file", path }),
            (None, None) => Err(Problem::new("\"key_file\" is missing", "give the key's file")),
            (Some(_), Some(_)) => {
                Err(Problem::new("there is a key_file too", "give one").under("passphrase_file"))
            }
        }
    }

    /// The cipher of a plain disk, or of a volume that is being made.
    fn cipher(&self) -> Cipher {
        self.cipher.unwrap_or(CipherName::Xts).into()
    }

    fn options(&self) -> CryptOptions {
        let options = Crypt::options().discard(self.discard);
        let options = options.sector_size(self.sector_size.unwrap_or_default());
        let slot = self.key_slot.and_then(|slot| u8::try_from(slot.0).ok());
        slot.map_or(options, |slot| options.key_slot(slot))
    }

    /// Checks that what the spec says of the cipher and the sector size, if anything, is true of
    /// `crypt`.
    fn check_against(&self, crypt: &Crypt) -> Result<(), Problem> {
        let (cipher, sector_size) = match self.format {
            Format::Plain => (Some(self.cipher()), self.sector_size.or(Some(BlockSize::B512))),
            _ => (self.cipher.map(Cipher::from), self.sector_size),
        };
        let (key, actual) = if cipher.is_some_and(|cipher| cipher != crypt.cipher()) {
            ("cipher", crypt.cipher().to_string())
        } else if sector_size.is_some_and(|size| size != crypt.sector_size()) {
            ("sector_size", crypt.sector_size().bytes().to_string())
        } else {
            return Ok(());
        };
        Err(Problem::new(format_args!("the header says {actual}"), "leave this out").under(key))
    }
}

impl ResourceSpec for CryptSpec {
    fn verifies_bases(&self) -> bool {
        true
    }

    fn is_filter(&self) -> bool {
        true
    }

    fn check(&self) -> Result<(), Problem> {
        let for_luks = [
            ("passphrase_file", self.passphrase_file.is_some()),
            ("key_slot", self.key_slot.is_some()),
        ];
        let for_plain =
            [("iv_offset", self.iv_offset.0 != 0), ("iv_large_sectors", self.iv_large_sectors)];
        let (foreign, cause, remedy) = match self.format {
            Format::Plain => (for_luks, "this is for LUKS", "set format = \"luks2\""),
            _ => (for_plain, "a LUKS header settles this", "leave it out"),
        };
        if let Some((key, _)) = foreign.into_iter().find(|&(_, is_given)| is_given) {
            return Err(Problem::new(cause, remedy).under(key));
        }
        if self.key_slot.is_some_and(|slot| slot.0 > LAST_KEY_SLOT) {
            let remedy = format!("give 0 to {LAST_KEY_SLOT}");
            return Err(Problem::new("there is no such keyslot", remedy).under("key_slot"));
        }
        let units = self.sector_size.unwrap_or_default().bytes() / BlockSize::B512.bytes();
        if !self.iv_offset.0.is_multiple_of(units.into()) {
            let error = CryptError::IvOffset(self.iv_offset.0);
            return Err(Problem::from_error(error).under("iv_offset"));
        }
        self.secret().map(drop)
    }

    fn uses(&self) -> Vec<Use> {
        vec![Use::whole("base", crate::section::BDEV.id(&self.base))]
    }

    fn preflight(&self, preflight: &PreflightInput) -> Result<Option<Info>, Problem> {
        // A bdev that keeps running has its key, whatever has become of the file.
        if preflight.running.is_none() {
            let file = self.secret()?;
            let len = file.preflight()?;
            if self.format == Format::Plain {
                let fits = self.cipher().check_key_length(len);
                fits.map_err(|error| Problem::from_error(error).under(file.key))?;
            }
        }
        let (Format::Plain, Some(base)) = (self.format, preflight.bases[0]) else {
            return Ok(None);
        };
        let block = base.block_size().max(self.sector_size.unwrap_or_default());
        let size = Size(base.size() - base.size() % u64::from(block.bytes()));
        let too_small = |_| Problem::new("it is less than a sector", "extend it").under("base");
        size.capacity(block).map(Some).map_err(too_small)
    }

    fn warnings(&self) -> Vec<Problem> {
        self.secret().ok().and_then(KeyFile::exposure).into_iter().collect()
    }

    fn can_overlap(&self) -> bool {
        true
    }

    /// The passphrase of a volume is not tried here, since that would take seconds twice.
    fn check_start(&self, cx: &Context) -> Result<(), Problem> {
        let predicted = match (self.format, Base::of(cx, &self.base)) {
            _ if cx.options.erase => Ok(()),
            (Format::Plain, _) => match self.secret()?.read() {
                Ok(key) => Attempt::new(self, cx, &key)?.predict(),
                Err(problem) => Err(problem.into()),
            },
            (_, Ok(base)) => self.next_step(cx, &base).map(drop),
            (_, Err(_)) => Ok(()),
        };
        // Any other failure is the preflight's to tell, or may pass.
        if let Err(Refusal::Guard(problem)) = predicted { Err(problem) } else { Ok(()) }
    }

    fn start(&self, cx: &Context) -> Result<Box<dyn Running>, Problem> {
        let base = Base::of(cx, &self.base)?;
        let inherited = cx.handover.as_ref().map_or(Ok(None), handover::restore_key)?;
        let mut unlocked = match (self.format, inherited) {
            (Format::Plain, Some(key)) => Attempt::new(self, cx, &key)?.resume(base)?,
            (Format::Plain, None) => {
                Attempt::new(self, cx, &self.secret()?.read()?)?.start(base)?
            }
            (_, Some(key)) => self.resume_luks(cx, base, &key)?,
            (_, None) => self.start_luks(cx, base)?,
        };
        unlocked.warnings.extend(self.warnings().iter().map(Problem::to_string));
        if unlocked.crypt.header_is_damaged() {
            let warning = "one copy of the LUKS2 header is damaged; run `cryptsetup repair`";
            tracing::warn!("{}: {warning}", cx.id);
            unlocked.warnings.push(warning.into());
        }
        Ok(Box::new(unlocked))
    }

    /// An update is possible if `next` only spells out, or leaves out, what is in effect.
    fn can_update_in_place(&self, next: &Resource, cx: &Context) -> bool {
        let (Some(next), Some(own)) = (next.spec::<Self>(), cx.own::<Unlocked>()) else {
            return false;
        };
        *self == Self { cipher: self.cipher, sector_size: self.sector_size, ..next.clone() }
            && next.check_against(&own.crypt).is_ok()
    }

    fn status(&self, cx: &Context) -> Details {
        let crypt = cx.own::<Unlocked>().map(|own| &own.crypt);
        let luks = crypt.and_then(|crypt| crypt.luks());
        BdevKindStatus::Crypt(CryptStatus {
            format: luks.map_or(self.format.word().into(), |it| format!("luks{}", it.version)),
            uuid: luks.map(|luks| luks.uuid.clone()),
            cipher: crypt.map(|crypt| crypt.cipher().to_string()),
            sector_size: crypt.map(|crypt| crypt.sector_size().bytes()),
            discard: self.discard,
        })
        .into()
    }
}

struct Unlocked {
    crypt: Arc<Crypt>,
    base: Base,
    /// Updates the disk's record, which only a plain disk has.
    tracker: Option<Tracker>,
    undo: Undo,
    warnings: Vec<String>,
}

impl Unlocked {
    fn new(crypt: Arc<Crypt>, base: Base, undo: Undo) -> Self {
        Self { crypt, base, tracker: None, undo, warnings: Vec::new() }
    }
}

/// If `instance` is a plain disk, says that its ciphertext was zeroed on purpose.
pub fn note_wiped(instance: &Instance) {
    instance.downcast::<Unlocked>().and_then(|it| it.tracker.as_ref()).inspect(|it| it.refresh());
}

impl Running for Unlocked {
    fn bdev(&self) -> Option<Arc<dyn Bdev>> {
        Some(self.crypt.clone())
    }

    fn warnings(&self) -> Vec<String> {
        self.warnings.clone()
    }

    fn save(&self) -> Result<HandoverState, Problem> {
        handover::save_key(self.crypt.volume_key())
    }

    fn stop(self: Box<Self>) -> Result<(), Problem> {
        self.tracker.into_iter().for_each(Tracker::stop);
        Ok(())
    }

    fn undo(self: Box<Self>) -> Result<(), Problem> {
        let forgotten = self.tracker.map_or(Ok(()), Tracker::undo);
        self.undo.apply(&self.base, self.crypt.first_write().is_some()).and(forgotten)
    }
}
