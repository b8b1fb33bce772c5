//! The JSON area (3), and the one kind of volume that we serve.
//!
//! Objects are keyed by `u8`, which bounds their number. What only some types of object have is
//! optional, so that an unknown type is refused by its name.

use std::collections::BTreeMap;
use std::ops::Range;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::{CryptError, cipher_named, damaged, detached, excerpt, unknown};
use crate::crypt::key::Layout;
use crate::{BlockSize, Cipher};

/// A 64-bit number, which is written as a string.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Number(pub(super) u64);

impl TryFrom<String> for Number {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse().map(Self)
    }
}

/// A salt or a digest, which is written in Base64.
#[derive(Default, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Bytes(pub(super) Vec<u8>);

impl TryFrom<String> for Bytes {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let bytes = BASE64_STANDARD.decode(text).ok().filter(|bytes| bytes.len() <= 64);
        bytes.map(Self).ok_or("a salt or digest is not Base64 of at most 64 bytes")
    }
}

/// The top-level object (3.1). Tokens are ignored.
#[derive(Deserialize)]
pub(super) struct Metadata {
    keyslots: BTreeMap<u8, Keyslot>,
    segments: BTreeMap<u8, Segment>,
    digests: BTreeMap<u8, Digest>,
    config: Config,
}

/// A keyslot (3.2).
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Keyslot {
    pub(super) r#type: String,
    pub(super) key_size: usize,
    /// A keyslot of priority 0 is tried only if asked for, and one of 2 before one of 1.
    pub(super) priority: Option<u8>,
    pub(super) area: Area,
    pub(super) af: Splitter,
    pub(super) kdf: Kdf,
}

/// A keyslot's area (3.2.3).
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Area {
    pub(super) r#type: String,
    pub(super) offset: Number,
    pub(super) size: Number,
    pub(super) encryption: String,
    pub(super) key_size: usize,
}

/// The anti-forensic splitter (3.2.4).
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Splitter {
    pub(super) r#type: String,
    pub(super) stripes: usize,
    pub(super) hash: String,
}

/// A keyslot's key derivation function (3.2.5).
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Kdf {
    pub(super) r#type: String,
    pub(super) salt: Bytes,
    pub(super) hash: String,
    pub(super) iterations: u32,
    pub(super) time: u32,
    /// Argon2's memory, in KiB.
    pub(super) memory: u32,
    pub(super) cpus: u32,
}

/// A segment of encrypted data (3.3).
#[derive(Deserialize)]
struct Segment {
    r#type: String,
    offset: Number,
    /// The size in bytes, or "dynamic".
    size: String,
    iv_tweak: Option<Number>,
    encryption: Option<String>,
    sector_size: Option<u32>,
    integrity: Option<IgnoredAny>,
}

/// The digest of a volume key (3.4).
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Digest {
    pub(super) r#type: String,
    pub(super) keyslots: Vec<Number>,
    pub(super) segments: Vec<Number>,
    pub(super) hash: String,
    pub(super) iterations: u32,
    pub(super) salt: Bytes,
    pub(super) digest: Bytes,
}

/// The configuration (3.5). Its flags are ignored: discards are for the operator to allow.
#[derive(Deserialize)]
struct Config {
    keyslots_size: Number,
    requirements: Option<Requirements>,
}

#[derive(Deserialize)]
struct Requirements {
    #[serde(default)]
    mandatory: Vec<String>,
}

/// The data, and what guards its key.
pub(super) struct Volume {
    pub(super) offset: u64,
    /// The data's size, or `None` if the data ends where the base does.
    pub(super) size: Option<u64>,
    pub(super) cipher: Cipher,
    pub(super) layout: Layout,
    pub(super) digest: Digest,
    /// The keyslots that hold the volume key.
    pub(super) keyslots: Vec<(u8, Keyslot)>,
    /// Where the keyslots' areas may be.
    pub(super) areas: Range<u64>,
}

fn lists(ids: &[Number], id: u8) -> bool {
    ids.iter().any(|listed| listed.0 == u64::from(id))
}

fn unsupported<T>(what: impl Into<String>, remedy: &'static str) -> Result<T, CryptError> {
    Err(CryptError::Unsupported { what: what.into(), remedy })
}

impl Metadata {
    pub(super) fn parse(json: &[u8]) -> Result<Self, CryptError> {
        let explain = |error: serde_json::Error| excerpt(&error.to_string());
        serde_json::from_slice(json)
            .map_err(|error| damaged(format!("its metadata is not valid ({})", explain(error))))
    }

    fn only_segment(&self) -> Result<(u8, &Segment), CryptError> {
        const ELSEWHERE: &str = "open it with cryptsetup, and serve the device that this makes";
        let required = self.config.requirements.as_ref().map_or(&[][..], |all| &all.mandatory);
        if required.iter().any(|name| name.contains("reencrypt")) {
            let remedy = "finish that with `cryptsetup reencrypt --resume-only`";
            return unsupported("a volume that is being re-encrypted", remedy);
        }
        if let Some(name) = required.first() {
            return Err(unknown("LUKS2 requirement", name, ELSEWHERE));
        }
        let mut segments = self.segments.iter();
        let (Some((&id, segment)), None) = (segments.next(), segments.next()) else {
            return unsupported(format!("a volume of {} segments", self.segments.len()), ELSEWHERE);
        };
        if segment.r#type != "crypt" {
            return Err(unknown("type of segment", &segment.r#type, ELSEWHERE));
        }
        if segment.integrity.is_some() {
            return unsupported("a volume with integrity protection", ELSEWHERE);
        }
        Ok((id, segment))
    }

    pub(super) fn volume(self, header_size: u64) -> Result<Volume, CryptError> {
        let (id, segment) = self.only_segment()?;
        let cipher = cipher_named(segment.encryption.as_deref().unwrap_or_default())?;
        let (Some(Number(iv_offset)), Some(bytes)) = (segment.iv_tweak, segment.sector_size) else {
            return Err(damaged("its segment lacks an IV tweak or a sector size"));
        };
        let Ok(sector_size) = BlockSize::try_from(bytes) else {
            let remedy = "change to 512 or 4096 with `cryptsetup reencrypt --sector-size`";
            return unsupported(format!("a sector size of {bytes}"), remedy);
        };
        let size = (segment.size != "dynamic").then(|| segment.size.parse()).transpose();
        let size = size.map_err(|_| damaged("its segment's size is no number"))?;

        let areas = 2 * header_size..self.config.keyslots_size.0.saturating_add(2 * header_size);
        let offset = segment.offset.0;
        match offset {
            0 => return Err(detached()),
            _ if offset < areas.end => return Err(damaged("its data overlaps its keyslots")),
            _ => {}
        }
        let digest = self.digests.into_values().find(|digest| lists(&digest.segments, id));
        let digest = digest.ok_or_else(|| damaged("its segment has no digest"))?;
        let keyslots = self.keyslots.into_iter().filter(|&(id, _)| lists(&digest.keyslots, id));
        Ok(Volume {
            offset,
            size,
            cipher,
            // LUKS2 counts IVs in units of 512 bytes, whatever its sector size.
            layout: Layout { sector_size, iv_offset, iv_large_sectors: false },
            keyslots: keyslots.collect(),
            digest,
            areas,
        })
    }
}
