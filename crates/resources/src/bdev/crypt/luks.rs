//! Opens the LUKS volume that is meant, or makes a new one on a blank base.

use std::sync::Arc;

use bdev::{Crypt, CryptError, Scan, SetupIo, Signature};

use super::base::{Base, Undo, problem, unreadable};
use super::{CryptSpec, Format, Pin, Refusal, Unlocked, or_adopt, sample};
use crate::Context;
use crate::key_file::KeyFile;
use control_api::text::quoted;
use engine::topology::Problem;

/// A new volume's header and keyslot lie within this many bytes.
const WRITTEN: u64 = 512 << 10;

/// What is to be done with a base.
pub(super) enum Step {
    Open {
        version: u8,
    },
    /// The base is blank, as this scan has found.
    Format(Scan),
}

fn guard(cause: impl std::fmt::Display, remedy: impl std::fmt::Display) -> Refusal {
    Refusal::Guard(Problem::new(cause, remedy).under("base"))
}

impl CryptSpec {
    /// Looks at the base, and writes nothing.
    pub(super) fn next_step(&self, cx: &Context, base: &Base) -> Result<Step, Refusal> {
        let (name, options) = (self.base.as_str(), cx.options);
        let is_volatile = cx.stack.is_volatile(cx.id);
        let mut setup_io = SetupIo::new(base.bdev.clone()).map_err(unreadable)?;
        let scan = match (setup_io.luks(), cx.pinned()) {
            (Ok(luks), Some(Pin::Luks(uuid))) if luks.uuid != uuid && !options.erase => {
                let (found, uuid) = (quoted(&luks.uuid), quoted(&uuid));
                let cause = format!("{name:?} holds the LUKS volume {found}, and not {uuid}");
                return Err(guard(cause, or_adopt(cx, "put its storage back", "this is meant")));
            }
            (Ok(luks), _) if luks.version == 2 && self.format == Format::Luks1 => {
                let problem = Problem::new("the volume is LUKS2", "set format = \"luks2\"");
                return Err(problem.under("format").into());
            }
            (Ok(luks), _) => return Ok(Step::Open { version: luks.version }),
            (Err(CryptError::Unfinished), _) => Scan::SeemsBlank,
            (Err(CryptError::NotLuks), _) => base.scan().map_err(unreadable)?,
            (Err(CryptError::Read(error)), _) => return Err(unreadable(error).into()),
            (Err(error), _) => {
                return Err(Refusal::Guard(problem(error)));
            }
        };
        let was_plain = matches!(cx.pinned(), Some(Pin::Plain(_)));
        if let Scan::Data(offset) = scan {
            let size = usize::try_from(setup_io.info().size()).unwrap_or(usize::MAX);
            let start = setup_io.read(0, size.min(Signature::SPAN)).map_err(unreadable)?;
            let what = start.and_then(sample::signature);
            let what = what.unwrap_or_else(|| format!("data at byte {offset}"));
            let cause =
                format!("{name:?} has no LUKS header, and holds {what}, which is left untouched");
            let remedy = match was_plain {
                true => "it is a plain disk, so leave the format out",
                false => "check that it is the right bdev, or use a blank one for a new volume",
            };
            return Err(guard(cause, remedy));
        }
        let is_new = if options.is_known { was_plain } else { options.may_create };
        if is_new || is_volatile || options.erase {
            return Ok(Step::Format(scan));
        }
        Err(guard(
            format_args!("the LUKS volume is not on {name:?}, which is blank"),
            "put its storage back",
        ))
    }

    pub(super) fn start_luks(&self, cx: &Context, base: Base) -> Result<Unlocked, Problem> {
        let file = self.secret()?;
        let contents = file.read()?;
        let line = contents.split(|&byte| byte == b'\n').next().unwrap_or_default();
        let secret = if self.passphrase_file.is_some() { line } else { &contents };
        let unlock = |version| {
            let open = |secret| self.options().open_luks(base.bdev.clone(), secret);
            match open(secret) {
                // qemu-img takes all of a secret's file, so its final newline is in the passphrase.
                Err(CryptError::WrongKey) if version == 1 && secret != *contents => open(&contents),
                opened => opened,
            }
        };
        let opened = match self.next_step(cx, &base) {
            Ok(Step::Open { version }) => {
                unlock(version).map_err(|error| self.explain(error, file, &contents))
            }
            Ok(Step::Format(scan)) => {
                self.check_new(&base, secret)?;
                return self.format(cx, base, secret, Undo::Unformat { len: WRITTEN, scan });
            }
            Err(refusal) => Err(refusal),
        };
        match opened {
            Ok(crypt) => self.pin(cx, crypt, base, Undo::Nothing),
            Err(Refusal::Guard(_)) if cx.options.erase => {
                self.check_new(&base, secret)?;
                let undo = base.erase()?;
                self.format(cx, base, secret, undo)
            }
            Err(refusal) => Err(refusal.into()),
        }
    }

    /// Takes over from the last daemon, with the volume key that it had.
    pub(super) fn resume_luks(
        &self,
        cx: &Context,
        base: Base,
        key: &[u8],
    ) -> Result<Unlocked, Problem> {
        let crypt = self.options().reopen_luks(base.bdev.clone(), key);
        self.pin(cx, crypt.map_err(problem)?, base, Undo::Nothing)
    }

    fn check_new(&self, base: &Base, secret: &[u8]) -> Result<(), Problem> {
        if self.format == Format::Luks1 {
            let cause = "the base has no LUKS1 volume to open, and only LUKS2 volumes are made";
            Err(Problem::new(cause, "set format = \"luks2\"").under("format"))
        } else if base.bdev.info().read_only() {
            let cause = "it is read-only, and has no LUKS volume to open";
            Err(Problem::new(cause, "check that it is the right bdev").under("base"))
        } else if secret.is_empty() {
            Err(self.secret()?.problem("has an empty first line", "put the passphrase there"))
        } else {
            Ok(())
        }
    }

    fn format(
        &self,
        cx: &Context,
        base: Base,
        secret: &[u8],
        undo: Undo,
    ) -> Result<Unlocked, Problem> {
        match self.options().format_luks2(base.bdev.clone(), self.cipher(), secret) {
            Ok(crypt) => {
                tracing::info!("{}: made a LUKS2 volume on {:?}", cx.id, self.base.as_str());
                self.pin(cx, crypt, base, undo)
            }
            Err(error) => {
                // Formatting takes back its own writes.
                if matches!(undo, Undo::Restore { .. }) {
                    undo.apply(&base, false)?;
                }
                Err(problem(error))
            }
        }
    }

    fn pin(&self, cx: &Context, crypt: Crypt, base: Base, undo: Undo) -> Result<Unlocked, Problem> {
        if let Err(problem) = self.check_against(&crypt) {
            return undo.apply(&base, false).and(Err(problem));
        }
        crypt.luks().inspect(|luks| cx.pin(Pin::Luks(luks.uuid.clone())));
        Ok(Unlocked::new(Arc::new(crypt), base, undo))
    }

    /// `file` holds `contents`, of which an error may tell only whether it is a line of text.
    fn explain(&self, error: CryptError, file: KeyFile, contents: &[u8]) -> Refusal {
        match error {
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
                Refusal::Guard(file.problem("opens no keyslot", remedy))
            }
            CryptError::NoKeyslot if self.key_slot.is_some() => {
                Problem::from_error(error).under("key_slot").into()
            }
            CryptError::NoKeyslot => Refusal::Guard(problem(error)),
            _ => problem(error).into(),
        }
    }
}
