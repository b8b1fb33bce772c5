//! `kind = "crypt"`.

use std::path::PathBuf;
use std::sync::Arc;

use bdev::{Bdev, BlockSize, Cipher, Crypt, CryptError, Info};
use serde_json::{Value as Json, json};

use crate::resources::key_file::KeyFile;
use crate::resources::{Context, Definition, Legacy, Running, Survey, Use};
use crate::topology::size::Size;
use crate::topology::spec::{Folder, spec};
use crate::topology::value::{Value, parsed, words};
use crate::topology::{Name, Problem, Resource, schema};

const LAST_KEY_SLOT: u64 = 31;

words! {
    enum Format { Plain = "plain", Luks2 = "luks2" }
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
pub(crate) struct Whole(u64);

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
        /// "plain" has no header, "luks2" is a volume made by cryptsetup [default: plain]
        format: Format = Format::Plain,
        /// aes-xts-plain64 or aes-cbc-essiv:sha256 [default: the first, or the header's]
        cipher: Option<CipherName>,
        /// A file of raw bytes: the key itself, or for LUKS2 a keyslot's key file
        key_file: Option<PathBuf>,
        /// For LUKS2, a file whose first line is a keyslot's passphrase
        passphrase_file: Option<PathBuf>,
        /// For LUKS2, the one keyslot to try [default: all]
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

    fn plain_cipher(&self) -> Cipher {
        self.cipher.unwrap_or(CipherName::Xts).into()
    }

    fn unlock(&self, base: Arc<dyn Bdev>) -> Result<Crypt, Problem> {
        let file = self.secret()?;
        let contents = file.read()?;
        let secret = match self.passphrase_file {
            Some(_) => contents.split(|&byte| byte == b'\n').next().unwrap_or_default(),
            None => &contents,
        };
        self.open(base, secret).map_err(|error| self.explain(error, file, &contents))
    }

    /// With the key that the last daemon had.
    fn reopen(&self, base: Arc<dyn Bdev>, key: &[u8]) -> Result<Crypt, CryptError> {
        match self.format {
            Format::Plain => self.open(base, key),
            Format::Luks2 => Crypt::options().discard(self.discard).reopen_luks2(base, key),
        }
    }

    fn open(&self, base: Arc<dyn Bdev>, secret: &[u8]) -> Result<Crypt, CryptError> {
        let options = Crypt::options().discard(self.discard);
        match self.format {
            Format::Plain => options
                .sector_size(self.sector_size.unwrap_or_default())
                .iv_offset(self.iv_offset.0)
                .iv_large_sectors(self.iv_large_sectors)
                .open(base, self.plain_cipher(), secret),
            Format::Luks2 => {
                let slot = self.key_slot.and_then(|slot| u8::try_from(slot.0).ok());
                slot.map_or(options, |slot| options.key_slot(slot)).open_luks2(base, secret)
            }
        }
    }

    /// `file` holds `contents`, of which an error may tell only whether it is a line of text.
    fn explain(&self, error: CryptError, file: KeyFile, contents: &[u8]) -> Problem {
        let key = match error {
            CryptError::WrongKey => {
                let is_line = contents.strip_suffix(b"\n").is_some_and(|s| !s.contains(&b'\n'));
                let remedy = match self.passphrase_file {
                    None if is_line => {
                        "its final newline counts in a key_file, so if it is a passphrase, \
                         give it as passphrase_file"
                    }
                    Some(_) if is_line && contents.ends_with(b"\r\n") => {
                        "its line ends in CRLF, and the CR counts, so save it with LF alone"
                    }
                    Some(_) if contents.contains(&b'\n') => {
                        "check the passphrase, or if cryptsetup took this as a key file, \
                         newline and all, give it as key_file"
                    }
                    _ => "check that it is this volume's",
                };
                return file.problem("opens no keyslot", remedy);
            }
            CryptError::NotPlain => {
                let cause = "the base has a LUKS header, which plain encryption would overwrite";
                let remedy = "set format = \"luks2\", or erase the header with `wipefs --all`";
                return Problem::new(cause, remedy).under("base");
            }
            CryptError::KeyLength { .. } | CryptError::WeakKey if self.format == Format::Plain => {
                file.key
            }
            CryptError::NoKeyslot if self.key_slot.is_some() => "key_slot",
            _ => "base",
        };
        Problem::from_error(error).under(key)
    }

    /// Whether what it says of the cipher and the sector size, if anything, is true of `crypt`.
    fn check_against(&self, crypt: &Crypt) -> Result<(), Problem> {
        let (cipher, sector_size) = match self.format {
            Format::Plain => {
                (Some(self.plain_cipher()), self.sector_size.or(Some(BlockSize::B512)))
            }
            Format::Luks2 => (self.cipher.map(Cipher::from), self.sector_size),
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

impl Definition for CryptSpec {
    fn check(&self) -> Result<(), Problem> {
        let for_luks2 = [
            ("passphrase_file", self.passphrase_file.is_some()),
            ("key_slot", self.key_slot.is_some()),
        ];
        let for_plain =
            [("iv_offset", self.iv_offset.0 != 0), ("iv_large_sectors", self.iv_large_sectors)];
        let (foreign, cause, remedy) = match self.format {
            Format::Plain => (for_luks2, "this is for LUKS2", "set format = \"luks2\""),
            Format::Luks2 => (for_plain, "a LUKS2 header settles this", "leave it out"),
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
        vec![Use::whole("base", &self.base)]
    }

    fn survey(&self, survey: &Survey) -> Result<Option<Info>, Problem> {
        // One that runs on has its key, whatever has become of the file.
        if survey.running.is_none() {
            let file = self.secret()?;
            let len = file.survey()?;
            if self.format == Format::Plain {
                let fits = self.plain_cipher().check_key_length(len);
                fits.map_err(|error| Problem::from_error(error).under(file.key))?;
            }
        }
        let (Format::Plain, Some(base)) = (self.format, survey.bases[0]) else { return Ok(None) };
        let block = base.block_size().max(self.sector_size.unwrap_or_default());
        let size = Size(base.size() - base.size() % u64::from(block.bytes()));
        let too_small = |_| Problem::new("it is less than a sector", "extend it").under("base");
        size.capacity(block).map(Some).map_err(too_small)
    }

    fn cautions(&self) -> Vec<Problem> {
        self.secret().ok().and_then(KeyFile::exposure).into_iter().collect()
    }

    fn can_overlap(&self) -> bool {
        true
    }

    fn start(&self, cx: &Context) -> Result<Box<dyn Running>, Problem> {
        let base = cx.bdev(&self.base)?;
        let crypt = match cx.legacy.as_ref().map_or(Ok(None), Legacy::secret)? {
            Some(key) => self.reopen(base, &key).map_err(Problem::from_error)?,
            None => self.unlock(base)?,
        };
        self.check_against(&crypt)?;

        let mut warnings: Vec<_> = self.cautions().iter().map(Problem::to_string).collect();
        if crypt.header_is_damaged() {
            let warning = "one copy of the LUKS2 header is damaged; run `cryptsetup repair`";
            tracing::warn!("{}: {warning}", cx.id);
            warnings.push(warning.into());
        }
        Ok(Box::new(Unlocked { crypt: Arc::new(crypt), warnings }))
    }

    /// If `next` only spells out, or leaves out, what is in effect.
    fn can_become(&self, next: &Resource, cx: &Context) -> bool {
        let (Some(next), Some(own)) = (next.spec::<Self>(), cx.own::<Unlocked>()) else {
            return false;
        };
        *self == Self { cipher: self.cipher, sector_size: self.sector_size, ..next.clone() }
            && next.check_against(&own.crypt).is_ok()
    }

    fn status(&self, cx: &Context) -> Json {
        let crypt = cx.own::<Unlocked>().map(|own| &own.crypt);
        json!({
            "format": self.format.word(),
            "cipher": crypt.map(|crypt| crypt.cipher().to_string()),
            "sector_size": crypt.map(|crypt| crypt.sector_size().bytes()),
            "discard": self.discard,
        })
    }
}

struct Unlocked {
    crypt: Arc<Crypt>,
    warnings: Vec<String>,
}

impl Running for Unlocked {
    fn bdev(&self) -> Option<Arc<dyn Bdev>> {
        Some(self.crypt.clone())
    }

    fn warnings(&self) -> Vec<String> {
        self.warnings.clone()
    }

    fn bequeath(&self) -> Result<Legacy, Problem> {
        Legacy::of_secret(self.crypt.volume_key())
    }
}
